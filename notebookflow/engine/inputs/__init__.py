"""All that takes an origin, in its one order: feeds, inboxes, timers and recorded inputs."""
