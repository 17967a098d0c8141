"""Keeps, from one trace's events, the few that say something about communication."""

import re
import sys
from array import array
from collections import defaultdict
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from commtrace.errors import CommtraceError
from commtrace.tables.kineto import document
from commtrace.tables.kineto.document import Event, NotATraceError
from commtrace.tables.kineto.names import symmetric_operation
from commtrace.tables.kineto.scopes import STEP, is_scope

Thread = tuple[int | str | None, int | str | None]  # pid and tid

# The capitalised categories are those of torch 1.x, whose legacy profiler has none at all.
_HOST_CATEGORIES = {"cpu_op", "user_annotation", "Operator", "operator", None}
_KERNEL_CATEGORIES = {"kernel", "Kernel"}
_LAUNCH_CATEGORIES = {"cuda_runtime", "cuda_driver", "xpu_runtime", "privateuse1_runtime", "Runtime"}
_BACKEND_SPAN = re.compile(r"(nccl|ncclx|gloo|xccl|mpi|ucc|hccl):(?!:)")
NCCL_KERNEL = re.compile(r"(void )?(nccl|rccl|msccl).*[Kk]ernel")
_SYMMETRIC_KERNEL = re.compile(r"\b(multimem|one_shot|two_shot)_\w*(reduce|gather)\w*_kernel")
# These communicate too, but one kernel is not one collective: symmetric memory's signals, NVSHMEM, DeepEP,
# and the all-reduces of vLLM and TensorRT-LLM.
_LIBRARY_KERNEL = re.compile(
    r"(symmetric_memory|\(anonymous namespace\))::(barrier|put_signal|wait_signal)_kernel"
    r"|\b(nvshmem|deep_ep::|cross_device_reduce_|allreduce_fusion_kernel)"
)
_NOT_COMPUTATION = re.compile(r"Memset|dma|.*(Memcpy|Sync)")
MAX_MICROSECONDS = 4e15
MOST_REMEMBERED = 4096  # kinds of call; a job whose sizes always change must not fill the memory


class Kind(Enum):
    OPERATOR = auto()  # c10d::allreduce_
    SYMMETRIC = auto()  # symm_mem::one_shot_all_reduce
    RECORD = auto()  # record_param_comms
    BACKEND = auto()  # nccl:all_reduce
    SCOPE = auto()
    STEP = auto()
    WINDOW = auto()  # the whole profile
    LAUNCH = auto()
    COMMUNICATION = auto()  # a kernel that runs a call
    LIBRARY = auto()  # any other kernel that communicates
    COMPUTATION = auto()
    OTHER = auto()


class Arguments(msgspec.Struct, frozen=True, gc=False):
    """What calls that are alike have in common. The types vary with the version, so users check them."""

    collective: Any = msgspec.field(default=None, name="Collective name")
    dtype: Any = None
    in_numel: Any = msgspec.field(default=None, name="In msg nelems")
    out_numel: Any = msgspec.field(default=None, name="Out msg nelems")
    in_splits: Any = msgspec.field(default=None, name="In split size")
    out_splits: Any = msgspec.field(default=None, name="Out split size")
    group_name: Any = msgspec.field(default=None, name="Process Group Name")
    group_description: Any = msgspec.field(default=None, name="Process Group Description")
    group_ranks: Any = msgspec.field(default=None, name="Process Group Ranks")
    group_size: Any = msgspec.field(default=None, name="Group size")
    group_start: Any = msgspec.field(default=None, name="Global rank start")
    group_stride: Any = msgspec.field(default=None, name="Global rank stride")
    rank: Any = msgspec.field(default=None, name="Rank")
    source: Any = msgspec.field(default=None, name="Src Rank")
    destination: Any = msgspec.field(default=None, name="Dst Rank")
    is_async: Any = msgspec.field(default=None, name="Is asynchronized op")
    input_shapes: Any = msgspec.field(default=None, name="Input Dims")
    input_types: Any = msgspec.field(default=None, name="Input type")
    input_values: Any = msgspec.field(default=None, name="Concrete Inputs")
    device: Any = None


class _Ids(msgspec.Struct, gc=False):
    correlation: int | None = None
    external: int | None = msgspec.field(default=None, name="External id")
    old_external: int | None = msgspec.field(default=None, name="external id")
    seq: int | None = msgspec.field(default=None, name="Seq")


NO_ARGUMENTS = Arguments()


class Span(msgspec.Struct, gc=False):
    """Times are nanoseconds after the trace's base."""

    kind: Kind
    name: str
    thread: Thread
    start: int
    end: int
    arguments: Arguments = NO_ARGUMENTS
    external_id: int | None = None
    correlation: int | None = None
    seq: int | None = None


@lru_cache(maxsize=1 << 16)
def _classify(category: str | None, name: str) -> Kind:
    if category in _LAUNCH_CATEGORIES:
        return Kind.LAUNCH if "Launch" in name or "Enqueue" in name else Kind.OTHER
    if category in _KERNEL_CATEGORIES:
        if NCCL_KERNEL.match(name) or _SYMMETRIC_KERNEL.search(name):
            return Kind.COMMUNICATION
        if _LIBRARY_KERNEL.search(name):
            return Kind.LIBRARY
        return Kind.OTHER if _NOT_COMPUTATION.match(name) else Kind.COMPUTATION
    if category not in _HOST_CATEGORIES:
        return Kind.WINDOW if category == "Trace" else Kind.OTHER
    if name.startswith("c10d::") and name != "c10d::check_for_nan":
        return Kind.OPERATOR
    if symmetric_operation(name):
        return Kind.SYMMETRIC
    if name == "record_param_comms":
        return Kind.RECORD
    if _BACKEND_SPAN.match(name):
        return Kind.BACKEND
    return Kind.STEP if STEP.fullmatch(name) else Kind.SCOPE if is_scope(name) else Kind.OTHER


def nanoseconds(microseconds: Any) -> np.ndarray:
    """Scaling the whole number and the fraction apart keeps every digit."""
    fraction, whole = np.modf(np.asarray(microseconds, np.float64))
    return whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64)


def _nanoseconds(microseconds: float) -> int:
    whole = int(microseconds)
    return whole * 1000 + round((microseconds - whole) * 1000)


class Trace:
    """One file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.base_ns = 0
        self.host: str | None = None
        self.distributed: dict[str, Any] = {}
        self.has_devices = False
        self.spans: dict[Kind, list[Span]] = defaultdict(list)
        self.threads: dict[Thread, int] = {}
        self.graph_launches: set[int] = set()  # correlation ids
        # Launches and kernels are many, so they are rows of numbers in flat arrays.
        self._launches = array("d")
        self._kernels = array("d")
        self._shared: dict[Any, Any] = {}
        self._arguments: dict[bytes, Arguments] = {}
        self._decode_ids = msgspec.json.Decoder(_Ids, strict=False).decode
        self._decode_arguments = msgspec.json.Decoder(Arguments).decode

        has_events = is_kineto = False
        for part in document.parts(path):
            events = [
                event
                for event in part.trace_events or ()
                if event.ph == "X" and event.ts is not None and event.dur is not None
            ]
            self._add_metadata(part)
            self._add_events(events)
            has_events |= part.trace_events is not None
            is_kineto |= any(key is not None for key in (part.schema_version, part.distributed_info))
            is_kineto = is_kineto or any(event.cat in ("cpu_op", "Operator") for event in events)
        # Other tools, and commtrace itself, write the same container.
        if not has_events or not (is_kineto or self._kernels or self.communication()):
            raise NotATraceError(path)

    def communication(self) -> list[Span]:
        return [*self.spans[Kind.OPERATOR], *self.spans[Kind.RECORD], *self.spans[Kind.BACKEND]]

    def launches(self, correlations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each id, the number of the thread that launched it, or -1 if none did, and the time."""
        rows = np.frombuffer(self._launches).reshape(-1, 3)
        if not len(rows):
            return np.full(len(correlations), -1), np.zeros(len(correlations), np.int64)
        order = np.argsort(rows[:, 0], kind="stable")
        found = rows[order[np.searchsorted(rows[order, 0], correlations).clip(max=len(rows) - 1)]]
        return np.where(found[:, 0] == correlations, found[:, 1], -1).astype(int), nanoseconds(found[:, 2])

    def kernels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Their correlation ids, whether they communicate, and their starts and ends."""
        correlations, communicates, starts, durations = np.frombuffer(self._kernels).reshape(-1, 4).T
        starts = nanoseconds(starts)
        return correlations, communicates == 1, starts, starts + nanoseconds(durations)

    def _add_metadata(self, part: document.Part) -> None:
        if part.base_time_nanoseconds is not None:
            if not 0 <= part.base_time_nanoseconds < 1000 * MAX_MICROSECONDS:
                raise CommtraceError(f"{self.path} is not a valid trace: its base time is out of range")
            self.base_ns = int(part.base_time_nanoseconds)
        if isinstance(part.host_name, str):
            self.host = part.host_name
        if isinstance(part.distributed_info, dict):
            self.distributed = part.distributed_info
        self.has_devices |= bool(part.device_properties)

    def _add_events(self, events: list[Any]) -> None:
        other, launch, computation = Kind.OTHER, Kind.LAUNCH, Kind.COMPUTATION
        for event in events:
            kind = _classify(event.cat, str(event.name))
            if kind is other:
                continue
            if not (abs(event.ts) < MAX_MICROSECONDS and abs(event.dur) < MAX_MICROSECONDS / 4):
                raise CommtraceError(
                    f"{self.path} is not a valid trace: a time of {event.name!s:.80} is out of range"
                )
            if kind is launch:
                thread = self.threads.setdefault((event.pid, event.tid), len(self.threads))
                if (correlation := self._ids(event).correlation) is not None:
                    self._launches.extend((correlation, thread, event.ts))
                    if "Graph" in event.name:
                        self.graph_launches.add(correlation)
                continue
            if kind is computation or kind in (Kind.COMMUNICATION, Kind.LIBRARY):
                correlation = self._ids(event).correlation or -1
                self._kernels.extend((correlation, kind is not computation, event.ts, max(event.dur, 0)))
            if kind is not computation:
                self.spans[kind].append(self._span(kind, event))

    def _span(self, kind: Kind, event: Any) -> Span:
        share, thread, start = self._shared.setdefault, (event.pid, event.tid), _nanoseconds(event.ts)
        end = start + max(_nanoseconds(event.dur), 0)
        span = Span(kind, share(event.name, str(event.name)), share(thread, thread), start, end)
        if kind not in (Kind.SCOPE, Kind.STEP, Kind.WINDOW):
            ids = self._ids(event)
            span.external_id, span.correlation, span.seq = (
                ids.external or ids.old_external,
                ids.correlation,
                ids.seq,
            )
            try:
                arguments = self._decode_arguments(event.args)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return span
            span.arguments = self._shared_arguments(arguments)
        return span

    def _shared_arguments(self, arguments: Arguments) -> Arguments:
        """One object for calls that are alike, and one copy of each text for those that are not."""
        key = msgspec.json.encode(arguments)
        if key not in self._arguments:
            if len(self._arguments) == MOST_REMEMBERED:
                self._arguments.clear()
            values = msgspec.structs.astuple(arguments)
            self._arguments[key] = Arguments(*(sys.intern(v) if isinstance(v, str) else v for v in values))
        return self._arguments[key]

    def _ids(self, event: Event) -> _Ids:
        try:
            return self._decode_ids(event.args)
        except msgspec.DecodeError:
            return _Ids()
