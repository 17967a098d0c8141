"""Sums over a run, and comparisons of them."""
