"""Who makes the others wait."""
