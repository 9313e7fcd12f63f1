"""Calls to the outside world: made once, journaled, and found again in a replay."""
