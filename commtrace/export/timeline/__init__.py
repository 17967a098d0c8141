"""A run as a timeline, for Perfetto and Chrome."""
