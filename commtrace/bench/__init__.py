"""The redistribution benchmark. `measure.measure` runs a sweep's cases and returns a table."""
