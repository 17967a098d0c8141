"""Follows a live job: what is wrong with it now, as events, a terminal view and metrics."""
