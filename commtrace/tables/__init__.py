"""The tables of a run, and the readers that fill them. Nothing here imports torch."""
