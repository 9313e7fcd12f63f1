"""Speed and memory targets, stated as ratios within one run. Start with `python -m benchmarks --help`."""
