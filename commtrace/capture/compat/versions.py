"""The releases of torch that the tracer has been tested with."""

import functools
import sys

import torch

_NEWEST = (2, 16)
TESTED = "torch 2.11 to 2.16"


@functools.cache
def warn_once_if_newer() -> None:
    # Not a Python warning: a filter could turn that into an exception in the job.
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) > _NEWEST:
        print(
            f"commtrace: warning: tested with {TESTED}, and this is {torch.__version__}; "
            "it is traced, but some causes or times may be missing",
            file=sys.stderr,
        )
