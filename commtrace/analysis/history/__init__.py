"""What the step summaries tell of a run, whose older calls the size limit has dropped."""
