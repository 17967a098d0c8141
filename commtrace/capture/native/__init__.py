"""Builds and loads the native tracer."""
