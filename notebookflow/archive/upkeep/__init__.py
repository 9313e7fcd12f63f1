"""Repairing a damaged archive, and removing old ones."""
