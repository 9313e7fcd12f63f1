"""Following one event back to its causes, or forward to its fate."""
