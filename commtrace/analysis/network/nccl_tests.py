"""Reads nccl-tests' JSON, and its tables among the lines and prefixes that launchers and NCCL's log add."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from commtrace.analysis.network.curves import OPS, Measurement, bus_factor
from commtrace.errors import CommtraceError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_STARTING = re.compile(r"Collective test starting: *(\S+)")
_RANK = re.compile(r"\bRank +(\d{1,7}) +(?:Group +(\d{1,7}) +)?Pid +\d+ +on +(\S+) +device")
_GPUS = re.compile(r"\bnThread (\d{1,3}) nGpus (\d{1,3}) minBytes")
_HEADER = re.compile(r"\bsize +count +type\b.*\bbusbw")
# Size, count, type, reduction and root. In older releases a program has the last two only if it uses them.
_HEAD = re.compile(r"(?<![\w.])(\d{1,15}) +\d{1,15} +[a-z]\w+(?: +([a-z]+))?(?= +(-?\d)|)")
# Time, algbw, busbw and wrong results. The last shows that the line was not cut off inside the others.
_FIGURES = re.compile(
    r"(?<![\w.-])(\d{1,15}(?:\.\d+)?(?:e\+\d\d)?) +(\d{1,9}\.\d+) +(\d{1,9}\.\d+) +"
    r"(N/A|[\d.]+e[+-]\d+|\d+(?![\d.-]))"
)
_PROGRAMS = re.compile(
    r"all.?reduce|all.?gather|reduce.?scatter|all.?(?:to|2).?allv?|send.?recv|broadcast|reduce|gather|scatter"
    r"|hypercube"
)
_OP_OF_PROGRAM = {op.replace("_", ""): op for op in OPS} | {"sendrecv": "send", "all2all": "all_to_all"}
_REDUCING, _ROOTED = {"all_reduce", "reduce_scatter", "reduce"}, {"broadcast", "reduce", "gather", "scatter"}
# These cannot work in place, and say N/A there.
_NEVER_IN_PLACE = {"all_to_all", "send"}
_ROUNDING = 0.005  # of a bandwidth, which has two decimals
_ROUGH_US = 1e7  # from here on, a time is printed with two digits
_LONGEST_ROW, _LARGEST = 1024, 1e15


class _Row(NamedTuple):
    bytes: int
    time_us: float  # out of place, which is how torch calls all but the all-reduce
    algbw: float
    busbw: float
    reduces: bool
    has_root: bool
    checks: list[str]  # the wrong results, out of place and in place

    @property
    def rate(self) -> float | None:
        """The whole buffer's gigabytes a second, or None if the row contradicts itself."""
        rate = self.bytes / self.time_us / 1e3
        # Until 2020, the algbw of an all-gather or a reduce-scatter was its busbw.
        is_a_share = 0.49 * rate - _ROUNDING < self.algbw < 0.995 * rate
        if self.algbw == self.busbw and is_a_share and self.time_us < _ROUGH_US:
            return rate
        return self.algbw if abs(rate - self.algbw) <= 2 * _ROUNDING + 0.05 * rate else None


@dataclass
class _Table:
    program: str | None = None  # as the program itself says
    command: str = ""  # the last line before it that names a program
    gpus: int = 0  # of each process
    devices: dict[int, tuple[Any, str]] = field(default_factory=dict)  # by rank: its group and host
    rows: list[_Row] = field(default_factory=list)


def read_output(text: str, file_name: str) -> tuple[list[Measurement], list[str]]:
    """The measurements, and a sentence for each table that could not be used."""
    measurements, faults = _measure(_tables(text), file_name)
    if not measurements and not faults and re.search(r"\bbusbw\b|\bminBytes\b|Collective test", text):
        faults.append("it has no whole row of results; did the test fail?")
    return measurements, faults


def read_json(document: Any) -> tuple[list[Measurement], list[str]]:
    """The same, from the file that `-J` writes."""
    tables: dict[str, _Table] = {}
    try:
        devices = {
            int(each["rank"]): (each["group"], str(each["hostname"]))
            for each in document["config"]["devices"]
        }
        for result in document["results"]:
            name, figures = str(result["experiment_name"]), result["out_of_place"] or result["in_place"]
            time, algbw, busbw = (float(figures[key]) for key in ("time", "alg_bw", "bus_bw"))
            if 0 < result["size"] < _LARGEST and 0 < time < _LARGEST:
                row = _Row(result["size"], time, algbw, busbw, False, False, [])
                tables.setdefault(name, _Table(name, devices=devices)).rows.append(row)
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise CommtraceError(f"it is not JSON as nccl-tests writes it: {error!r}") from None
    return _measure(tables.values(), "")


def _measure(tables: Iterable[_Table], file_name: str) -> tuple[list[Measurement], list[str]]:
    measurements, faults = [], []
    for number, table in enumerate(tables, 1):
        try:
            table.rows = _sound(table.rows)
            ranks, hosts = _shape(table)
            op = _op(table, ranks, file_name)
        except CommtraceError as error:
            faults.append(f"table {number:,} {error}")
            continue
        measurements += [Measurement(op, ranks, hosts, row.bytes, row.time_us * 1e3) for row in table.rows]
    return measurements, faults


def _tables(text: str) -> Iterator[_Table]:
    table, command, begun = _Table(), "", ""
    for line in _COLOUR.sub("", text.replace("\t", " ").replace("\xa0", " ")).splitlines():
        # A message of NCCL's can land inside a row, whose figures then follow on a later line.
        if (head := _HEAD.search(line)) and "NCCL " not in line[: head.start()]:
            begun = line[head.start() :][:_LONGEST_ROW]
            row = _row(begun)
        else:
            row = _row(f"{begun} {line[:_LONGEST_ROW]}") if begun and "NCCL " in begun else None
        if row:
            table.rows += [row] if row.bytes and row.time_us else []
            command = begun = ""
            continue
        starting, gpus, rank = (pattern.search(line) for pattern in (_STARTING, _GPUS, _RANK))
        if table.rows and (starting or rank or "minBytes" in line or _HEADER.search(line)):
            yield table
            # A table without a list of its own shares that of the one before.
            table = _Table(command=command, gpus=table.gpus, devices=dict(table.devices))
        if starting:
            table.program = starting[1]
        elif gpus:
            count = int(gpus[1]) * int(gpus[2])
            table.gpus, table.devices = count, table.devices if count == table.gpus else {}
        elif rank:
            if int(rank[1]) in table.devices:
                table.devices = {}
            table.devices[int(rank[1])] = rank[2], rank[3]
        elif "_perf" in line and "concluded" not in line:
            command = " ".join(word for word in re.findall(r"\w+", line) if "_perf" in word)
            table.command = table.command if table.rows else command
    if table.rows:
        yield table


def _row(text: str) -> _Row | None:
    head = _HEAD.match(text)
    found = list(_FIGURES.finditer(text, head.end())) if head else []
    if not head or not found:
        return None
    time, algbw, busbw = map(float, found[0].group(1, 2, 3))
    has_root = (head[3] or "").isdecimal() and head.start(3) < found[0].start()
    checks = [figures[4] for figures in found]
    return _Row(int(head[1]), time, algbw, busbw, head[2] not in (None, "none"), has_root, checks)


def _sound(rows: list[_Row]) -> list[_Row]:
    """A small call's bandwidth is rounded to nothing, so only the larger ones vouch for the table."""
    larger = sorted(rows)[-3:]
    if sum(row.rate is None for row in larger) * 2 > len(larger):
        raise CommtraceError(
            "has sizes and times (us) that do not give its algbw; run a recent release, without -C"
        )
    return [row for row in rows if row.rate is not None]


def _shape(table: _Table) -> tuple[int, int]:
    if not table.devices and table.gpus > 1 and any(row.algbw != row.busbw for row in table.rows):
        # If there were more processes than one, busbw will not fit.
        return table.gpus, 1
    if set(table.devices) != set(range(len(table.devices) or 1)):
        raise CommtraceError("lacks some or all of the `Rank ... on HOST` lines; keep the output's beginning")
    # NCCL_TESTS_SPLIT runs several groups side by side.
    hosts = [host for group, host in table.devices.values() if group == table.devices[0][0]]
    if len(hosts) < 2:
        raise CommtraceError("ran on one rank; give nccl-tests -g, or build it with MPI=1 for mpirun")
    return len(hosts), len(set(hosts))


def _op(table: _Table, ranks: int, file_name: str) -> str:
    """Only recent releases name the program. Otherwise the figures and the file's name must tell."""
    row = max(table.rows, key=lambda row: row.algbw)
    margin = 4 * _ROUNDING + 0.002 * row.busbw
    possible = {op for op in OPS if abs((row.rate or 0) * bus_factor(op, ranks) - row.busbw) <= margin}
    if table.program is not None:
        if not (named := _ops_named(table.program)) <= set(OPS) or not named:
            raise CommtraceError(f"is of {table.program}, which matches no operation of torch")
        possible &= named
    else:
        # sendrecv prints a reduction that it does not use.
        possible = {op for op in possible if op == "send" or (op in _REDUCING) == row.reduces}
        possible = {op for op in possible if (op in _ROOTED) == row.has_root}
    if not possible:
        raise CommtraceError(
            f"has a busbw that fits no operation on its {ranks:,} ranks; are `Rank` lines missing?"
        )
    clues = [_ops_named(table.command), _ops_named(file_name)]
    if len(row.checks) == 2 and row.checks[0] != "N/A":
        clues.append(_NEVER_IN_PLACE if row.checks[1] == "N/A" else possible - _NEVER_IN_PLACE)
    for clue in clues:
        possible = possible & clue or possible
    if len(possible) > 1:
        raise CommtraceError(f"could be {' or '.join(sorted(possible))}; put its program in the file's name")
    return possible.pop()


def _ops_named(text: str) -> set[str]:
    programs = (re.sub(r"[^a-z2]", "", name) for name in _PROGRAMS.findall(text.lower()))
    return {_OP_OF_PROGRAM.get(name, name) for name in programs}
