"""Reads the traces that torch.profiler writes, as docs/kineto-traces.md describes."""
