"""Leaves a note in the trace when the job communicates in a way that passes no operator."""

import functools
from typing import Any

from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import SymmetricMemory
from commtrace.capture.native import extension

# These launch kernels of their own.
_LIBRARIES = ("deep_ep", "nvshmem", "torchcomms")
_HANDLE_METHODS = ("barrier", "put_signal", "wait_signal", "get_buffer", "get_remote_tensor")
_HANDLE_NOTE = (
    "The job uses a symmetric memory handle directly. Only symm_mem:: operators are traced, so its barriers, "
    "signals and copies between ranks are missing."
)


def follow_unseen(features: Features) -> None:
    def note_library(library: str, _: Any) -> None:
        features.note(
            f"The job imports {library}. What it sends passes no operator of torch's, and is missing."
        )

    def note_use_of(handle: Any) -> None:
        for name in vars(handle).keys() & _HANDLE_METHODS:
            patches.replace(
                handle, name, extension.wrap_with_note(getattr(handle, name), handle, _HANDLE_NOTE)
            )

    for library in _LIBRARIES:
        features.when_imported(library, functools.partial(note_library, library))
    patches = features.patches(SymmetricMemory)
    patches.when_found(SymmetricMemory.handle, note_use_of)
