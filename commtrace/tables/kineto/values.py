"""Reads argument values, which are numbers in one version and text in another. Anything else is None."""

from typing import Any


def count_of(value: Any, below: int = 1 << 62) -> int | None:
    is_digits = isinstance(value, str) and value.strip().isdecimal() and len(value) < 20
    if is_digits or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return value if type(value) is int and 0 <= value < below else None


def counts_of(value: Any, below: int = 1 << 62) -> list[int] | None:
    """A list, or text such as `[1, 2]`. One that Kineto shortened holds `...`, and so is None."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        value = value[1:-1].split(",") if value[1:-1].strip() else []
    if not isinstance(value, list):
        return None
    counts = [count for item in value if (count := count_of(item, below)) is not None]
    return counts if len(counts) == len(value) else None


def item_of(values: Any, position: int | None) -> Any:
    return (
        values[position]
        if isinstance(values, list) and position is not None and position < len(values)
        else None
    )
