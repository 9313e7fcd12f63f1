"""The archive explorer. It shows what is on disk, and only its four actions write there."""

from notebookflow.viz.explorer.explorer import Explorer, explore

__all__ = ["Explorer", "explore"]
