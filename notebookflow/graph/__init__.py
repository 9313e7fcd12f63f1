"""Stages, paths and the checks on their wiring. Everything here is an immutable value; nothing runs."""
