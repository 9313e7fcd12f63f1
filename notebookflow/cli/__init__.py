"""The command lines: `nf.main` for a script, and `notebookflow` for archives."""
