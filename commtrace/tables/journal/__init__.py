"""Reads the journals that docs/journal-format.md describes."""
