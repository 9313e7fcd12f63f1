"""The files of a run: how they are written, found, checked and compacted."""
