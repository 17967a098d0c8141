"""A network as JSON, which `bench --save-network` writes, and in which the presets are kept."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from commtrace.analysis.network.curves import OPS, Curve, Measurement
from commtrace.errors import CommtraceError

FORMAT = "commtrace network"
_VERSION = 1
_LARGEST = 2**53


def to_text(curves: Sequence[Curve], about: Mapping[str, Any]) -> str:
    rows = [
        {"op": curve.op, **curve.shape._asdict()}
        | {name: [round(value) for value in getattr(curve, name)] for name in ("bytes", "time_ns")}
        for curve in curves
    ]
    text = json.dumps({"format": FORMAT, "version": _VERSION, **about, "curves": rows}, indent=2)
    # Each list of numbers goes on one line.
    return re.sub(r"\[\n([\d,\s]+)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


def loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CommtraceError(f"it is cut off or is not valid JSON: {error}") from None


def parse(text: str) -> dict[str, Any]:
    document = loads(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise CommtraceError(f'its "format" is not "{FORMAT}"')
    if document.get("version") != _VERSION:
        raise CommtraceError(f'its "version" is not {_VERSION}; a later commtrace may read it')
    return document


def measurements_in(document: Mapping[str, Any]) -> Iterator[Measurement]:
    curves = document.get("curves")
    if not isinstance(curves, list) or not curves:
        raise CommtraceError('it has no list of "curves"')
    for number, curve in enumerate(curves, 1):
        if fault := _fault(curve):
            raise CommtraceError(f"curve {number:,} {fault}")
        for size, time in zip(curve["bytes"], curve["time_ns"], strict=True):
            yield Measurement(curve["op"], int(curve["ranks"]), int(curve["hosts"]), size, time)


def _fault(curve: Any) -> str | None:
    if not isinstance(curve, dict) or curve.get("op") not in OPS:
        return f'needs an "op", one of {", ".join(OPS)}'
    ranks, hosts, sizes, times = map(curve.get, ("ranks", "hosts", "bytes", "time_ns"))
    if not all(_is_amount(count) and count % 1 == 0 for count in (ranks, hosts)):  # type: ignore[operator]
        return 'needs whole numbers of "ranks" and "hosts"'
    if curve["ranks"] < max(2, curve["hosts"]):
        return 'needs at least two "ranks", and no more "hosts" than ranks'
    if not all(isinstance(each, list) and each and all(map(_is_amount, each)) for each in (sizes, times)):
        return 'needs lists of "bytes" and "time_ns", with numbers of at least 1'
    if len(curve["bytes"]) != len(curve["time_ns"]):
        return 'needs as many "time_ns" as "bytes"'
    return None


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 1 <= value < _LARGEST
