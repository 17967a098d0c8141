"""Joins the ranks: matching, clocks and cost."""
