"""Folds by event time."""
