"""Timelines, table files and reports."""
