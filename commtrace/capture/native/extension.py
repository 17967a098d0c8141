"""The native tracer's names, which `extension.pyi` describes. Using the first one builds and loads it."""

from typing import Any

from commtrace.capture.native.loader import load_native


def __getattr__(name: str) -> Any:
    # Tools that search every module for their own markers must not start a build.
    if name.startswith("_"):
        raise AttributeError(name)
    value = globals()[name] = getattr(load_native(), name)
    return value
