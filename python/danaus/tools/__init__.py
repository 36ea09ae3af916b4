"""Helpers that Monarch keeps under this name."""
