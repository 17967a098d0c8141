"""Checks one rank's calls against the numbers that a test expects."""

import difflib
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.errors import CommtraceError

_OPS = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce"),
    *("gather", "scatter", "barrier", "send", "recv", "custom"),
)
_CEILING = "max_"
_QUANTITIES = (*_OPS, "calls", "bytes", "implicit")
_CAUSE = ("src", "dst", "kind", "aten_op", "arg_index")
_SITE = ("op", "mesh_dim", "cause", "cause_detail", *_CAUSE, "phase", "module", "source")


@dataclass(frozen=True)
class Limit:
    quantity: str
    number: int
    is_ceiling: bool


@dataclass(frozen=True)
class Breach:
    limit: Limit
    actual: int
    sites: list[dict[str, Any]]  # of the calls that counted, each with its `calls` and `bytes`; most first


def parse_limits(given: Mapping[str, object]) -> list[Limit]:
    limits = []
    for name, number in given.items():
        quantity = name.removeprefix(_CEILING)
        if quantity not in _QUANTITIES:
            close = difflib.get_close_matches(quantity, _QUANTITIES, 1)
            hint = f"did you mean {name.removesuffix(quantity)}{close[0]}? " if close else ""
            raise CommtraceError(
                f"expect() has no {name!r}; {hint}It takes {', '.join(_QUANTITIES)}, and each with {_CEILING}"
            )
        if number is None:
            continue
        if isinstance(number, float) and number.is_integer():
            number = int(number)
        if isinstance(number, bool) or not isinstance(number, numbers.Integral) or number < 0:
            raise CommtraceError(f"expect() needs a whole number from 0 up for {name}, not {number!r}")
        limits.append(Limit(quantity, int(number), quantity != name))
    if not limits:
        raise CommtraceError("expect() has nothing to check; give it a number, such as all_gather=2")
    return limits


def breaches(calls: pl.DataFrame, redistributions: pl.DataFrame, limits: list[Limit]) -> Iterator[Breach]:
    causes = redistributions.select(*_CAUSE, redistribution_id="id")
    calls = calls.join(causes, on="redistribution_id", how="left", maintain_order="left")
    calls = calls.with_columns(bytes=CALL_BYTES.cast(pl.Int128))
    for limit in limits:
        counted, actual = _measure(calls, limit.quantity)
        if actual > limit.number or (actual < limit.number and not limit.is_ceiling):
            sites = counted.group_by(_SITE, maintain_order=True).agg(pl.sum("bytes"), calls=pl.len())
            order = "bytes" if limit.quantity == "bytes" else "calls"
            yield Breach(limit, actual, sites.sort(order, descending=True, maintain_order=True).to_dicts())


def _measure(calls: pl.DataFrame, quantity: str) -> tuple[pl.DataFrame, int]:
    if quantity == "bytes":
        return calls, int(calls["bytes"].sum())
    if quantity == "implicit":
        # One that only slices a replicated tensor has no calls, and does not count.
        calls = calls.filter(kind="implicit")
        return calls, calls["redistribution_id"].n_unique()
    if quantity != "calls":
        calls = calls.filter(op=quantity)
    return calls, calls.height
