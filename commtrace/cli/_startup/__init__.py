"""The folder that `run` and `exec` put on the job's PYTHONPATH."""
