"""A run, live in a notebook: its counts and state to look at, and controls to drive it."""

from notebookflow.viz.dashboard.board import Dashboard, dashboard

__all__ = ["Dashboard", "dashboard"]
