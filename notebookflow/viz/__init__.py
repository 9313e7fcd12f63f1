"""Pictures of flows and runs. This layer only observes: displaying something never changes it."""
