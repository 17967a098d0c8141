"""Importing this module before Polars keeps Polars to one thread.

On the small tables of a watch, more threads only spin, and take the cores of the job beside it.
"""

import os
import sys

_VARIABLE = "POLARS_MAX_THREADS"

if "polars" not in sys.modules and _VARIABLE not in os.environ:
    os.environ[_VARIABLE] = "1"
    import polars

    polars.thread_pool_size()  # starts the pool
    del os.environ[_VARIABLE]  # the commands that we start must not inherit it
