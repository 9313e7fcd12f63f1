"""A seeded simulation of disk faults and crashes. docs/guarantees.md says what it covers."""
