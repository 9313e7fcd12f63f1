"""Flows and runs. Stepping, running, replaying and resuming are one engine, fed differently."""
