"""Runs that begin from an archive, and the checkpoints that shorten them."""
