"""Finds the network that `--network` and `--link` name."""

import json
import os
import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.network import nccl_tests, saved
from commtrace.analysis.network.curves import Measurement, curves_of
from commtrace.analysis.network.measured import measurements_of
from commtrace.analysis.network.model import Network
from commtrace.errors import CommtraceError
from commtrace.tables.journal.layout import SUFFIX
from commtrace.tables.reader import read
from commtrace.tables.text import clean

PRESET_FOLDER = Path(__file__).with_name("presets")
PRESETS = ("a100", "h100", "h200", "b200")

_LARGEST_FILE, _MOST_FILES, _MOST_NOTES = 256 << 20, 10_000, 3
_RATE = re.compile(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?([kmgtKMGT])(i?)([bB]its?|[bB]ytes?|b|B)(/s|ps)?")


def parse_rate(text: str) -> float:
    """Bytes a second. A capital B means bytes, and a small one bits."""
    match = _RATE.fullmatch(text.strip())
    if match and float(match[1]) > 0:
        number, prefix, binary, unit, per_second = match.groups()
        # Whoever types `50gb` has left out the capitals that would tell.
        if unit == "b" and prefix.islower() and per_second != "ps":
            raise CommtraceError(
                f"--link: {text!r} could be bits or bytes; write {number}{prefix}bit, or B for bytes"
            )
        scale = (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
        return float(number) * scale / (8 if unit == "b" or unit.lower().startswith("bit") else 1)
    raise CommtraceError(f"--link: {text!r} is not a rate, such as 400Gbit or 50GB/s")


def load_network(name: str, link: str | None = None) -> Network:
    rate = None if link is None else parse_rate(link)
    try:
        # A folder of runs may well be called h100. `./h100` names that.
        network = _preset(name.lower()) if name.lower() in PRESETS else _from_path(name)
    except CommtraceError as error:
        raise CommtraceError(f"--network: {error}") from None
    return network if rate is None else replace(network, link=rate)


def _preset(name: str) -> Network:
    document = saved.parse((PRESET_FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    return Network(name, curves_of(saved.measurements_in(document)), parse_rate(document["link"]))


def _from_path(name: str) -> Network:
    path = Path(name)
    if not name or not os.path.exists(path):
        raise CommtraceError(f"{name!r} is neither a file, a folder nor a preset: {', '.join(PRESETS)}")
    files = sorted(filter(os.path.isfile, islice(path.rglob("*"), _MOST_FILES))) if path.is_dir() else [path]
    measurements: list[Measurement] = []
    faults: list[str] = []
    for file in files:
        try:
            found, own_faults = _read_file(file, str(file.relative_to(path.parent)))
        except (CommtraceError, OSError) as error:
            found, own_faults = [], [getattr(error, "strerror", None) or str(error)]
        measurements += found
        faults += [f"{file}: {fault}" for fault in own_faults]
    if faults and not measurements:
        raise CommtraceError(faults[0])
    if not (curves := curves_of(measurements or _of_run(path))):
        raise CommtraceError(f"{name} is a run with no timed calls that all of their ranks recorded")
    notes = [f"Left out of the network: {fault}" for fault in faults[:_MOST_NOTES]]
    if len(faults) > _MOST_NOTES:
        notes.append(f"So were {len(faults) - _MOST_NOTES:,} more tables or files.")
    return Network(clean(name), curves, notes=tuple(map(clean, notes)))


def _read_file(file: Path, label: str) -> tuple[list[Measurement], list[str]]:
    if file.suffix == SUFFIX:
        return [], []
    with file.open("rb") as stream:
        content = stream.read(_LARGEST_FILE)
    text = content.decode(json.detect_encoding(content), errors="replace")
    if f'"{saved.FORMAT}"' in text or (text.lstrip().startswith("{") and '"curves"' in text):
        return list(saved.measurements_in(saved.parse(text))), []
    if text.lstrip().startswith("{") and '"nccl_version"' in text and '"minimum_bytes"' in text:
        return nccl_tests.read_json(saved.loads(text))
    # A profiler's trace is long, and holds no table.
    return ([], []) if '"traceEvents"' in text else nccl_tests.read_output(text, label)


def _of_run(path: Path) -> list[Measurement]:
    try:
        tables = read(path)
    except CommtraceError:
        raise CommtraceError(
            f"{path} holds no network from `bench --save-network`, no output of nccl-tests, "
            "and no run that can be read"
        ) from None
    return list(measurements_of(build_graph(join_ranks(tables))))
