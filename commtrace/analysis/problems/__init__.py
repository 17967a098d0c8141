"""Hangs, deaths and mismatches."""
