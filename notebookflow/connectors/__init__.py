"""Feeds and sinks for the world outside a flow."""
