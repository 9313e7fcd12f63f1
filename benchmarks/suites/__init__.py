"""Each module here is a suite: it has `run(quick)`, which yields one `Ratio` per row of the results table."""
