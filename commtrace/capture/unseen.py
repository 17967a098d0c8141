"""Leaves a note in the trace when the job communicates in a way that passes no operator."""

import sys

import torch

from commtrace.capture.compat.patches import Patches
from commtrace.capture.native import extension

# These launch kernels of their own.
_LIBRARIES = ("deep_ep", "nvshmem", "torchcomms")
_HANDLE_METHODS = ("barrier", "put_signal", "wait_signal", "get_buffer", "get_remote_tensor")
_HANDLE_NOTE = (
    "The job uses a symmetric memory handle directly. Only symm_mem:: operators are traced, so its barriers, "
    "signals and copies between ranks are missing."
)


def follow_unseen(patches: Patches) -> None:
    for library in _LIBRARIES:
        patches.when_imported(library, lambda _: note_libraries(patches))
    handle = getattr(torch._C._distributed_c10d, "_SymmetricMemory", object)
    for name in vars(handle).keys() & _HANDLE_METHODS:
        original = getattr(handle, name)
        patches.replace(handle, name, extension.wrap_with_note(original, handle, _HANDLE_NOTE))


def note_libraries(patches: Patches) -> None:
    for library in _LIBRARIES:
        if library in sys.modules:
            extension.note(
                f"The job imports {library}. What it sends passes no operator of torch's, and is missing."
            )
