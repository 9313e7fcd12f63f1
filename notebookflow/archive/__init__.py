"""Journals, commit logs, the manifest and the audit. Nothing here needs the user's code."""
