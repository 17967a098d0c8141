"""Decodes a trace's JSON a block at a time, so that memory does not grow with the file.

A block is cut between two events and closed with `]}`, and the next is opened again. A cut anywhere else,
such as inside a string, leaves invalid JSON, so a wrong guess is noticed and the block grows instead.
"""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from commtrace.errors import CommtraceError

BLOCK_SIZE = 1 << 20

_OPEN, _CLOSE = b'{"traceEvents":[', b"]}"
_BETWEEN_EVENTS = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|args|ts|dur|pid|tid|id|bp)")')
_TRACE_OBJECT = re.compile(rb'\s*\{.*?"(?:traceEvents|schemaVersion|deviceProperties)"', re.DOTALL)
_TRACE_ARRAY = re.compile(rb'\s*\[\s*\{.*?"ph"\s*:\s*"', re.DOTALL)
_BARELY_BEGUN = re.compile(rb'\s*(\{\s*("\w*)?)?')
_NO_ARGUMENTS = msgspec.Raw(b"{}")


class NotATraceError(CommtraceError):
    """A stray file, if it lies in a folder."""

    def __init__(self, path: Path, *, is_empty: bool = False) -> None:
        cause = "empty" if is_empty else "neither a commtrace journal nor a torch.profiler trace"
        super().__init__(f"{path} is {cause}")


class Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | int | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: msgspec.Raw = _NO_ARGUMENTS  # decoded only for the few events that need it


class Part(msgspec.Struct, rename="camel"):
    """Some consecutive events, and the top-level keys that came with them."""

    trace_events: list[Event] | None = None
    schema_version: Any = None
    device_properties: Any = None
    distributed_info: Any = None
    base_time_nanoseconds: int | float | None = None
    host_name: Any = msgspec.field(default=None, name="host_name")


_DECODER = msgspec.json.Decoder(Part, strict=False)


def parts(path: Path) -> Iterator[Part]:
    try:
        yield from _parts(path, _blocks(path))
    except EOFError:
        raise _cut_off(path) from None
    except (zlib.error, gzip.BadGzipFile) as error:
        raise CommtraceError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise CommtraceError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise CommtraceError(f"{path} is not a valid trace: it is nested too deeply") from None


def _blocks(path: Path) -> Iterator[bytes]:
    """The file as UTF-8 with no byte order mark. Its content, not its name, says whether it is compressed."""
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        block = file.read(BLOCK_SIZE).removeprefix(codecs.BOM_UTF8)
        is_wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16")(errors="replace")
        while block:
            yield decoder.decode(block).encode() if is_wide else block
            block = file.read(BLOCK_SIZE)


def _parts(path: Path, blocks: Iterator[bytes]) -> Iterator[Part]:
    text, ending = next(blocks, b""), b""
    if _BARELY_BEGUN.fullmatch(text) and ".trace." in path.name.lower():
        raise _cut_off(path)
    if _TRACE_ARRAY.match(text):  # the oldest traces are bare arrays
        text, ending = _OPEN[:-1] + text, b"}"
    elif not _TRACE_OBJECT.match(text):
        raise NotATraceError(path, is_empty=not text)
    least = 0
    for block in blocks:
        cut = _last_cut(text) if len(text) >= least else None
        part = cut and _decode(path, text[: cut.start() + 1] + _CLOSE, len(_CLOSE))
        if cut and part and part.trace_events is not None:
            yield part
            text, least = _OPEN + text[cut.end() :], 0
        elif len(text) >= least:
            least = 2 * len(text)  # keeps the work linear, however often a cut fails
        text += block
    part = _decode(path, text + ending, len(ending))
    if part is None:
        raise _cut_off(path)
    yield part


def _last_cut(text: bytes) -> re.Match[bytes] | None:
    for start in (max(len(text) - 8192, 0), 0):
        if cuts := list(_BETWEEN_EVENTS.finditer(text, start)):
            return cuts[-1]
    return None


def _decode(path: Path, text: bytes, added: int) -> Part | None:
    """None if `text`, whose last `added` bytes are ours, stops too early."""
    for is_repaired in (False, True):
        try:
            return _DECODER.decode(text)
        except msgspec.ValidationError as error:
            cause = re.sub(r"\[\d+\]", "[]", str(error))  # the index counts from this block
            raise CommtraceError(f"{path} is not a valid trace: {cause}") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            found = re.search(r"\(byte (\d+)\)", str(error))
            position = int(found[1]) if found else 0
            if "truncated" in str(error) or position >= len(text) - added:
                return None
            if is_repaired:
                cause = str(error).removeprefix("JSON is malformed: ").partition(" (byte")[0]
                near = " ".join(text[max(position - 40, 0) : position + 20].decode(errors="replace").split())
                raise CommtraceError(f"{path} is not valid JSON: {cause} near {near!r}") from None
        text = _repaired(text)
    return None


def _repaired(text: bytes) -> bytes:
    """Undoes the ways in which Kineto, which escapes nothing, is known to break JSON."""

    def escape(name: re.Match[bytes]) -> bytes:
        try:
            msgspec.json.decode(name[2])
            return name[0]
        except msgspec.DecodeError:
            return name[1] + msgspec.json.encode(name[2][1:-1].decode())

    text = text.decode(errors="replace").encode()
    text = re.sub(rb'("name": ?)("(?:(?!"pid").)*?")(?=,\s*"pid")', escape, text)
    text = re.sub(rb'(": ?)(?:-?(?:nan|NaN|inf|Infinity)\b|(?=,\s))', rb"\1null", text)
    return re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", b" ", text)


def _cut_off(path: Path) -> CommtraceError:
    return CommtraceError(f"{path} is cut off: it ends before the trace does; copy or export it again")
