"""The contract's names for operations and element types, which a trace spells in several ways."""

import re
from functools import cache
from typing import Any

# In order: the first that a name contains wins.
_OPS = {
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send",
    "recv": "recv",
}
_KNOWN_NAME = re.compile(
    rf"(?:monitored|sparse)?({'|'.join(_OPS)})(?:v|base|oop|single|anysource|intotensor|tensor|coalesced)*"
)

SYMMETRIC_MEMORY = "symm_mem::"
# Whole words, or `_async_input_mm` would be a put. Puts and gets have no call at their other end to match.
_SYMMETRIC_OP = re.compile(
    r"(?<![a-z])(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|reduce|put|get(?!_remote))(?![a-z])"
)

# A type's name and size, then how record_param_comms and the shapes spell it.
_DTYPES: list[tuple[Any, ...]] = [
    ("bool", 1, "Bool"),
    ("uint8", 1, "Byte", "unsigned char"),
    ("int8", 1, "Char", "signed char"),
    ("int16", 2, "Short", "short int"),
    ("int32", 4, "Int"),
    ("int64", 8, "Long", "long int", "long long", "__int64"),
    ("uint16", 2, "short unsigned int", "unsigned short"),
    ("uint32", 4, "unsigned int"),
    ("uint64", 8, "long unsigned int", "unsigned long"),
    ("float16", 2, "Half"),
    ("bfloat16", 2),
    ("float32", 4, "Float"),
    ("float64", 8, "Double"),
    ("complex32", 4, "ComplexHalf", "complex<Half>"),
    ("complex64", 8, "ComplexFloat", "complex<float>"),
    ("complex128", 16, "ComplexDouble", "complex<double>"),
]
_BY_SPELLING = {spelling.lower(): (row[0], row[1]) for row in _DTYPES for spelling in (row[0], *row[2:])}


def symmetric_operation(name: str) -> str | None:
    """Such as `all_gather` or `put`, if `name` is a symmetric memory operator that communicates."""
    found = _SYMMETRIC_OP.search(name) if name.startswith(SYMMETRIC_MEMORY) else None
    return found[1] if found else None


def is_fused(name: str) -> bool:
    """Whether the operator computes while it communicates, as asynchronous tensor parallelism does."""
    return name.startswith(f"{SYMMETRIC_MEMORY}fused_")


@cache
def op_of(name: str) -> str:
    """For `c10d::allreduce_`, `nccl:send 0->1`, `all_to_allv` and the like."""
    if word := symmetric_operation(name):
        return _OPS.get(word.replace("_", ""), "custom")
    letters = re.sub(r"[^a-z]", "", name.rpartition(":")[2].lower())
    known = _KNOWN_NAME.fullmatch(letters)
    return _OPS[known[1]] if known else "custom"


@cache
def op_of_kernel(name: str) -> str:
    letters = name.replace("(anonymous namespace)", "").partition("(")[0].lower().replace("_", "")
    if "sendrecv" in letters:  # also runs all-to-all, gather and scatter
        return "custom"
    return next((op for word, op in _OPS.items() if word in letters), "custom")


def dtype_of(spelling: Any) -> tuple[str, int] | None:
    """A type's name and its size in bytes, or None if `spelling` names no element type."""
    if not isinstance(spelling, str):
        return None
    spelling = spelling.replace("c10::", "").lower()
    return (spelling, 1) if spelling.startswith(("float8_", "float4_")) else _BY_SPELLING.get(spelling)
