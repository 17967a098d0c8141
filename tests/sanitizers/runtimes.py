"""For the tests that cannot work under a sanitizer."""

import ctypes

import pytest

RUNTIMES = {"address": "asan", "thread": "tsan"}
FORKED_THREADS = "ThreadSanitizer cannot follow the threads of a forked child"
OWN_MEMORY = "a sanitizer has an allocator and shadow memory of its own"


def skip_if_sanitized(reason, sanitizers=tuple(RUNTIMES)):
    if any(hasattr(ctypes.CDLL(None), f"__{RUNTIMES[sanitizer]}_init") for sanitizer in sanitizers):
        pytest.skip(reason)
