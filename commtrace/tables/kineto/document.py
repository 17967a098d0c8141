"""Decodes a trace's JSON a block at a time, so that memory does not grow with the file.

A block is cut between two events and closed with `]}`, and the next is opened again. A cut anywhere else,
such as inside a string, leaves invalid JSON, so a wrong guess is noticed and the block grows instead,
up to a limit.
"""

import codecs
import gzip
import os
import re
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from commtrace.errors import CommtraceError

BLOCK_SIZE = 1 << 20
# Of one event, or of what precedes or follows the events. Decoded, text can take 45 times its size.
MAX_EVENT_SIZE = 16 << 20
# Real traces shrink 10 to 30 times. It is checked for each window, so a sound start excuses nothing later.
MAX_COMPRESSION = 200
COMPRESSION_WINDOW = 64 << 20
# A disk sector. A crash or a broken copy leaves whole ones unwritten, and no JSON or gzip holds such a run.
_ZEROS = bytes(512)

_OPEN, _CLOSE = b'{"traceEvents":[', b"]}"
_BETWEEN_EVENTS = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_TRACE_OBJECT = re.compile(rb'\s*\{.*?"(?:traceEvents|schemaVersion|deviceProperties)"', re.DOTALL)
_TRACE_ARRAY = re.compile(rb'\s*\[\s*\{.*?"ph"\s*:\s*"', re.DOTALL)
_BARELY_BEGUN = re.compile(rb'\s*(\{\s*("\w*)?)?')
_CONTROLS_TO_SPACES = bytes(32 if byte < 32 and byte not in b"\t\n\r" else byte for byte in range(256))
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


def _blocks(path: Path) -> Iterator[bytes]:
    """The file as UTF-8 with no byte order mark. Its content, not its name, says whether it is compressed.

    A block's faults are raised after it is yielded, so that the caller can first dismiss a stray file.
    """
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        # Looking ahead spares reading gigabytes in vain, and gzip would step through the zeros one by one.
        ends_in_zeros = _ends_in_zeros(raw)
        block = (file.read1 if ends_in_zeros else file.read)(BLOCK_SIZE).removeprefix(codecs.BOM_UTF8)
        is_wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16")(errors="replace")
        window_start = window_size = 0
        while block:
            yield decoder.decode(block).encode() if is_wide else block
            if ends_in_zeros or _ZEROS in block:
                raise CommtraceError(
                    f"{path} is damaged: zeros stand where part of the trace should be; "
                    "copy or export it again"
                )
            window_size += len(block)
            if window_size >= COMPRESSION_WINDOW:
                if window_size > MAX_COMPRESSION * (raw.tell() - window_start):
                    raise CommtraceError(
                        f"{path} unpacks to more than {MAX_COMPRESSION} times its size, unlike a real trace; "
                        "if it is one, unpack it first"
                    )
                window_start, window_size = raw.tell(), 0
            block = file.read(BLOCK_SIZE)


def _ends_in_zeros(file: BinaryIO) -> bool:
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), len(_ZEROS), max(size - len(_ZEROS), 0)) == _ZEROS


def _parts(path: Path, blocks: Iterator[bytes]) -> Iterator[Part]:
    text, ending = next(blocks, b""), b""
    if _BARELY_BEGUN.fullmatch(text.rstrip(b"\0")) and ".trace." in path.name.lower():
        raise _cut_off(path)
    if _TRACE_ARRAY.match(text):  # the oldest traces are bare arrays
        text, ending = _OPEN[:-1] + text, b"}"
    elif not _TRACE_OBJECT.match(text):
        raise NotATraceError(path, is_empty=not text)
    tried = 0  # where the last cut that failed ends
    for block in blocks:
        cut = _last_cut(text, tried)
        part = cut and _decode(path, text[: cut.start() + 1] + _CLOSE, len(_CLOSE))
        if cut and part and part.trace_events is not None:
            yield part
            text, tried = _OPEN + text[cut.end() :], 0
        elif cut:
            tried = cut.end()
        del part  # or two decoded copies of a long header would be held at once
        if len(text) > MAX_EVENT_SIZE:
            raise CommtraceError(
                f"{path} is not a valid trace: one event, or the text around the events, is longer than "
                f"{MAX_EVENT_SIZE >> 20} MiB; it begins {_excerpt(text.removeprefix(_OPEN)[:80])!r}"
            )
        text += block
    part = _decode(path, text + ending, len(ending))
    if part is None:
        raise _cut_off(path)
    yield part


def _last_cut(text: bytes, earliest: int) -> re.Match[bytes] | None:
    for start in (max(len(text) - 8192, earliest), earliest):
        if cuts := deque(_BETWEEN_EVENTS.finditer(text, start), maxlen=1):
            return cuts[0]
    return None


def _excerpt(text: bytes) -> str:
    return " ".join(text.decode(errors="replace").split())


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
                near = _excerpt(text[max(position - 40, 0) : position + 20])
                raise CommtraceError(f"{path} is not valid JSON: {cause} near {near!r}") from None
        text = _repaired(text)
    return None


def _repaired(text: bytes) -> bytes:
    """Undoes the ways in which Kineto, which escapes nothing, is known to break JSON."""

    def escape(name: re.Match[bytes]) -> bytes:
        if name[3] is None:
            return name[0]
        try:
            msgspec.json.decode(name[2])
            return name[0]
        except msgspec.DecodeError:
            return name[1] + msgspec.json.encode(name[2][1:-1].decode()) + name[3]

    text = text.decode(errors="replace").encode()
    # Every attempt matches. One that failed would scan the rest of its line again for each later name.
    text = re.sub(rb'(?m)("name": ?)(".*?)(?:(?<=")(,\s*"pid")|"pid"|$)', escape, text)
    text = re.sub(rb'": ?(?:-?(?:nan|NaN|inf|Infinity)\b|(?=,\s))', b'": null', text)
    return text.translate(_CONTROLS_TO_SPACES)


def _cut_off(path: Path) -> CommtraceError:
    return CommtraceError(f"{path} is cut off: it ends before the trace does; copy or export it again")
