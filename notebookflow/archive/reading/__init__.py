"""A run's rows, counts and losses, as tables and DataFrames."""
