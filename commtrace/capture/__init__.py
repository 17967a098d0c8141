"""Everything that runs inside the traced job."""
