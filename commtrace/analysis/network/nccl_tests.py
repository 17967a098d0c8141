"""Reads what nccl-tests prints, among the lines and prefixes that launchers and NCCL's own log add."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from commtrace.analysis.network.curves import OPS, Measurement, bus_factor
from commtrace.errors import CommtraceError

# A message of NCCL's can land in the middle of a row, which goes on after the message's line break.
_NOISE = re.compile(r"\x1b\[[0-9;]*m|[\w.-]{1,64}:\d+:\d+ \[\d+\] NCCL INFO [^\n]*\n")
_STARTING = re.compile(r"Collective test starting: *(\S+)")
_RANK = re.compile(r"\bRank +(\d{1,7}) +(?:Group +(\d{1,7}) +)?Pid +\d+ +on +(\S+) +device")
_HEADER = re.compile(r"\bsize +count +type\b.*\bbusbw")
# In older releases, a program has the columns `redop` and `root` only if it uses them.
_ROW = re.compile(r"(?<![\w.])(\d{1,15}) +(\d{1,15}) +([a-z]\w+) +(?:([a-z]+) +)?(-?\d.*)")
_NUMBER = re.compile(r"\d{1,15}(?:\.\d+)?(?:e[+-]\d\d)?")
_PROGRAMS = re.compile(
    r"all.?reduce|all.?gather|reduce.?scatter|all.?(?:to|2).?allv?|send.?recv|broadcast|reduce|gather|scatter"
    r"|hypercube"
)
_OP_OF_PROGRAM = {op.replace("_", ""): op for op in OPS} | {"sendrecv": "send", "all2all": "all_to_all"}
_REDUCING, _ROOTED = {"all_reduce", "reduce_scatter", "reduce"}, {"broadcast", "reduce", "gather", "scatter"}
# These cannot work in place, and say N/A there.
_NEVER_IN_PLACE = {"all_to_all", "send"}
_ROUNDING = 0.005  # of a bandwidth, which has two decimals


class _Row(NamedTuple):
    bytes: int
    time_us: float  # out of place, which is how torch calls all but the all-reduce
    algbw: float
    busbw: float
    reduces: bool
    has_root: bool
    checks: list[str]  # the wrong results, out of place and in place


@dataclass
class _Table:
    program: str | None = None  # as the program itself says
    command: str = ""  # the last line before it that names a program
    devices: dict[int, tuple[str | None, str]] = field(default_factory=dict)  # by rank: its group and host
    rows: list[_Row] = field(default_factory=list)


def read_output(text: str, file_name: str) -> tuple[list[Measurement], list[str]]:
    """The measurements, and a sentence for each table that could not be used."""
    measurements, faults = [], []
    for number, table in enumerate(_tables(text), 1):
        try:
            ranks, hosts = _shape(table)
            op = _op(table, ranks, file_name)
        except CommtraceError as error:
            faults.append(f"table {number:,} {error}")
            continue
        measurements += [Measurement(op, ranks, hosts, row.bytes, row.time_us * 1e3) for row in table.rows]
    if not measurements and not faults and re.search(r"\bbusbw\b|\bminBytes\b|Collective test", text):
        faults.append("it has no whole row in which size, time (us) and algbw agree; did the test fail?")
    return measurements, faults


def _tables(text: str) -> Iterator[_Table]:
    table, command = _Table(), ""
    for line in _NOISE.sub("", text.replace("\t", " ").replace("\xa0", " ")).splitlines():
        if row := _row(line):
            table.rows.append(row)
            command = ""
            continue
        starting, rank = _STARTING.search(line), _RANK.search(line)
        if table.rows and (starting or rank or "minBytes" in line or _HEADER.search(line)):
            yield table
            table = _Table(command=command, devices=dict(table.devices))
        if starting:
            table.program = starting[1]
        elif rank:
            # A table without a list of its own shares that of the one before.
            if int(rank[1]) in table.devices:
                table.devices = {}
            table.devices[int(rank[1])] = rank[2], rank[3]
        elif "_perf" in line and "concluded" not in line:
            command = " ".join(word for word in re.findall(r"\w+", line) if "_perf" in word)
            table.command = table.command if table.rows else command
    if table.rows:
        yield table


def _row(line: str) -> _Row | None:
    if not (match := _ROW.search(line[:1024])):
        return None
    size, words = int(match[1]), match[5].split()
    for has_root_column in (True, False):
        # The word after the three figures shows that the line was not cut off inside them.
        figures, rest = words[has_root_column:][:3], words[has_root_column:][3:]
        if not rest or not all(map(_NUMBER.fullmatch, figures)):
            continue
        time, algbw, busbw = map(float, figures)
        if size and time and abs(size / time / 1e3 - algbw) <= 2 * _ROUNDING + 0.02 * algbw:
            has_root = has_root_column and words[0].isdecimal()
            return _Row(size, time, algbw, busbw, match[4] not in (None, "none"), has_root, rest[::4][:2])
    return None


def _shape(table: _Table) -> tuple[int, int]:
    if not table.devices or len(table.devices) != max(table.devices) + 1:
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
    possible = {op for op in OPS if abs(row.algbw * bus_factor(op, ranks) - row.busbw) <= margin}
    if table.program is not None:
        if not (named := _ops_named(table.program)) <= set(OPS) or not named:
            raise CommtraceError(f"is of {table.program}, which matches no operation of torch")
        possible &= named
    else:
        # sendrecv prints a reduction that it does not use.
        possible = {op for op in possible if op == "send" or (op in _REDUCING) == row.reduces}
        possible = {op for op in possible if (op in _ROOTED) == row.has_root}
    if not possible:
        raise CommtraceError(f"has a busbw that fits no operation on its {ranks:,} ranks; are some cut off?")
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
