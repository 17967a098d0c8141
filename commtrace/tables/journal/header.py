"""A journal's header: who wrote it, when, and how much."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commtrace._version import __version__
from commtrace.errors import CommtraceError
from commtrace.tables.journal import layout
from commtrace.tables.journal.layout import Stream
from commtrace.tables.text import clean


class NewerFormatError(CommtraceError):
    """Never skipped like other unreadable files: the run that the user wants may be this very one."""


@dataclass(frozen=True, eq=False)
class Header:
    """Times are on the process's monotonic clock."""

    path: Path
    chunk_size: int
    rank: int
    world_size: int
    state: str
    message: str | None
    explicit_steps: bool
    start_ns: int
    end_ns: int
    to_unix_ns: int  # what to add to a time
    heartbeat_period_ns: int
    stall_after_ns: int
    chunks: int
    size_limit: int  # in bytes; 0 in version 1
    written: dict[Stream, int]
    dropped: dict[Stream, int]
    host: str | None
    pid: int | None
    torch: str | None
    clock: str
    job: str
    launcher: str | None
    command: str | None
    is_root: bool
    attempt: int
    max_restarts: int | None
    agent: str | None  # torchrun's process, as `pid:start`
    ranks_per_host: int | None
    ordinal: int
    process_start_ns: int
    library_roots: tuple[str, ...]
    package_roots: tuple[str, ...]

    @property
    def calls(self) -> int:
        """How many records of communication were written."""
        return sum(count for stream, count in self.written.items() if stream != Stream.STEPS)

    def overlaps(self, other: "Header") -> bool:
        return self.clock == other.clock and self.start_ns <= other.end_ns and other.start_ns <= self.end_ns


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(path, file.read(layout.HEADER_SIZE))
    except OSError as error:
        raise CommtraceError(f"cannot read {path}: {error.strerror}") from None


def parse_header(path: Path, data: bytes) -> Header:
    _check_format(path, data)
    fields = layout.HEADER.unpack_from(data)
    chunk_size, rank, world_size, state, flags, start, unix_start, end, period, stall_after = fields[2:12]
    version, chunks = fields[1], fields[12]
    *counts, message = layout.HEADER_TAILS[version].unpack_from(data, layout.HEADER.size)
    size_limit = counts.pop(0) if version > 1 else 0
    written, dropped = counts[: len(counts) // 2], counts[len(counts) // 2 :]
    try:
        process = json.loads(_text(data[layout.PROCESS]))
    except (ValueError, RecursionError):
        process = None
    if not (
        isinstance(process, dict)
        and 0 < chunk_size <= layout.MAX_CHUNK_SIZE
        and chunk_size % layout.HEADER_SIZE == 0
        # A live writer sets the rank and the world size one after the other.
        and -1 <= rank < (world_size if world_size > 0 else layout.MAX_RANKS)
        and -1 <= world_size <= layout.MAX_RANKS
        and state < len(layout.STATES)
        and all(0 <= time < layout.MAX_MONOTONIC_NS for time in (start, end, period))
        and all(0 <= count < layout.MAX_COUNT for count in (unix_start, size_limit, *written, *dropped))
    ):
        raise CommtraceError(f"{path} has a damaged header")
    to_unix = unix_start - start
    process_start = _number(process.get("process_start_ns")) or unix_start
    ranks_per_host = _number(process.get("ranks_per_host")) or 0
    return Header(
        path=path,
        chunk_size=chunk_size,
        rank=rank if world_size > 0 else -1,
        world_size=world_size,
        state=layout.STATES[state],
        message=_text(message) or None,
        explicit_steps=bool(flags & layout.EXPLICIT_STEP),
        start_ns=start,
        end_ns=max(start, end),
        to_unix_ns=to_unix,
        heartbeat_period_ns=period,
        stall_after_ns=stall_after,
        chunks=chunks,
        size_limit=size_limit,
        written=_by_stream(written),
        dropped=_by_stream(dropped),
        host=_string(process.get("host")),
        pid=_number(process.get("pid")),
        torch=_string(process.get("torch")),
        clock=_string(process.get("clock")) or f"unnamed clock of {path.name}",
        job=_string(process.get("job")) or "",
        launcher=_string(process.get("launcher")),
        command=_string(process.get("command")),
        is_root=process.get("is_root") is True,
        attempt=_number(process.get("attempt")) or 0,
        max_restarts=_number(process.get("max_restarts")),
        agent=_string(process.get("agent")),
        ranks_per_host=ranks_per_host if 0 < ranks_per_host <= layout.MAX_RANKS else None,
        ordinal=_number(process.get("ordinal")) or 0,
        process_start_ns=min(start, process_start - to_unix),
        library_roots=_strings(process.get("library_roots")) + _plumbing_roots(process),
        package_roots=_strings(process.get("package_roots")),
    )


def _check_format(path: Path, data: bytes) -> None:
    if not data:
        raise CommtraceError(f"{path} is empty")
    if not layout.MAGIC.startswith(data[: len(layout.MAGIC)]):
        raise CommtraceError(f"{path} is not a commtrace journal")
    if len(data) >= 12:
        version = int.from_bytes(data[8:12], "little")
        found = f"it has journal format {version}, and commtrace {__version__} reads format"
        if version > layout.VERSION:
            raise NewerFormatError(f"{path} is too new: {found} {layout.VERSION}; upgrade commtrace")
        if version < layout.OLDEST_VERSION:
            raise CommtraceError(f"{path} is too old: {found} {layout.OLDEST_VERSION}; trace the job again")
    if len(data) < layout.HEADER_SIZE:
        raise CommtraceError(f"{path} is truncated: it ends inside its header, before any record")


def _by_stream(counts: list[int]) -> dict[Stream, int]:
    return {stream: counts[stream - 1] if stream <= len(counts) else 0 for stream in layout.RECORDS}


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="backslashreplace")


def _number(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < layout.MAX_COUNT else None


def _string(value: Any) -> str | None:
    return clean(value) if isinstance(value, str) else None


def _plumbing_roots(process: dict[str, Any]) -> tuple[str, ...]:
    prefix = "".join(_strings([process.get("plumbing_prefix")]))
    return tuple(prefix + root for root in _strings(process.get("plumbing_roots")))


def _strings(value: Any) -> tuple[str, ...]:
    return tuple(clean(item) for item in value if isinstance(item, str)) if isinstance(value, list) else ()
