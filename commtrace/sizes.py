"""Sizes as users type them."""

import re


def parse_bytes(text: str) -> int | None:
    """From text such as 4096, 200MB or 1.5GiB; None if it is no size."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if match is None:
        return None
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0))
