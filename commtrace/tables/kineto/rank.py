"""Turns one trace into one rank's tables."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.kineto import scopes
from commtrace.tables.kineto.calls import Call, find_calls, unexplained_kernels
from commtrace.tables.kineto.events import Kind, Span, Thread, Trace
from commtrace.tables.kineto.groups import GroupKey, Groups, distributed_info
from commtrace.tables.kineto.messages import Messages
from commtrace.tables.kineto.names import is_fused
from commtrace.tables.kineto.symmetric import SymmetricOperators
from commtrace.tables.kineto.values import count_of
from commtrace.tables.text import clean

_BATCH_ROWS = 8192


class RankTables:
    """In `collectives`, `group` is a position in `group_keys`, since labels depend on the other ranks."""

    def __init__(self, trace: Trace, rank: int) -> None:
        self.rank = rank
        self.groups = Groups(distributed_info(trace))
        self.group_keys: dict[GroupKey, int] = {}
        self.first_seqs: dict[GroupKey, int | None] = {}

        steps = _Steps(trace)
        symmetric = SymmetricOperators(trace)
        calls, self.kernels_without_call = find_calls(trace, symmetric.launched)
        calls = symmetric.absorb(calls)
        self.library_kernels = unexplained_kernels(trace, calls)
        redistributions = [
            span for span in trace.spans[Kind.SCOPE] if scopes.REDISTRIBUTION.fullmatch(span.name)
        ]
        redistributions.sort(key=lambda span: span.start)
        self.collectives = _table(
            pl.Schema(schema.COLLECTIVES | {"group": pl.UInt32()}),
            self._collective_rows(trace, calls, steps, redistributions),
        )
        self.redistributions = _table(
            schema.REDISTRIBUTIONS, self._redistribution_rows(trace, steps, redistributions)
        )
        self.steps = _table(schema.STEPS, ({"rank": rank, **row} for row in steps.rows))
        self.kernels = self._kernel_table(trace, steps, symmetric.communicating)
        self.row = self._rank_row(trace)

    def _collective_rows(
        self, trace: Trace, calls: list[Call], steps: "_Steps", redistributions: list[Span]
    ) -> Iterator[dict[str, Any]]:
        messages, surroundings = Messages(self.rank, self.groups), _Surroundings(trace)
        redistribution_ids = {id(span): number for number, span in enumerate(redistributions)}
        counts: Counter[tuple] = Counter()
        for number, call in enumerate(calls):
            on_host = call.span.kind is not Kind.COMMUNICATION
            issue = call.span.start if on_host else call.launch
            around = surroundings.at(call.span) if on_host else []
            causes = [redistribution_ids[id(span)] for span in around if id(span) in redistribution_ids]
            row = {
                "rank": self.rank,
                "id": number,
                **messages.describe(call),
                **scopes.explain([span.name for span in around]),
                **_times(call, trace),
                "issue_ns": None if issue is None else issue + trace.base_ns,
                "step": steps.at(issue),
                "thread": _thread_id(call.span) if on_host else None,
                "redistribution_id": causes[-1] if causes else None,
                "_waiting": False,
                "_abandoned": False,
            }
            if (
                call.op == "all_reduce"
                and row["cause"] == "unknown"
                and surroundings.follows_reducer(call.span)
            ):
                row["cause"] = "ddp"
            if (group := row["group"]) is not None:
                row["group"] = self.group_keys.setdefault(group, len(self.group_keys))
                pair = (call.op, row["peer"]) if call.op in ("send", "recv") else ()
                # A put or a get is made by one member alone, and must not shift its count.
                is_one_sided = call.span.kind is Kind.SYMMETRIC and call.op == "custom"
                if None not in pair and not is_one_sided:
                    row["seq"] = counts[row["group"], pair]
                    counts[row["group"], pair] += 1
                if not pair and row.get("seq") == 0:
                    seq = count_of(call.record.seq) if call.record else None
                    self.first_seqs[group] = seq - 1 if seq else None
            yield row

    def _redistribution_rows(
        self, trace: Trace, steps: "_Steps", spans: list[Span]
    ) -> Iterator[dict[str, Any]]:
        surroundings = _Surroundings(trace)
        for number, span in enumerate(spans):
            src, _, dst = span.name.removeprefix("redistribute ").partition(" -> ")
            yield {
                **scopes.explain([outer.name for outer in surroundings.at(span)]),
                "rank": self.rank,
                "id": number,
                "src": src,
                "dst": dst,
                "start_ns": span.start + trace.base_ns,
                "end_ns": span.end + trace.base_ns,
                "status": "done",
                "step": steps.at(span.start),
                "cause": "redistribution",
                "thread": _thread_id(span),
            }

    def _kernel_table(self, trace: Trace, steps: "_Steps", communicating: set[int]) -> pl.DataFrame:
        correlations, communicates, starts, ends = trace.kernels()
        threads, launches = trace.launches(correlations)
        launched = threads >= 0
        is_early = (
            launched & (launches < steps.starts[-1]) if len(steps.starts) > 1 else np.ones_like(launched)
        )
        columns = {
            "is_communication": communicates | np.isin(correlations, list(communicating)),
            "start_ns": starts + trace.base_ns,
            "end_ns": ends + trace.base_ns,
            "step": np.where(launched, steps.at_each(launches), -1),
            "before_last_step": is_early,
        }
        table = pl.DataFrame(columns).with_columns(pl.col("step").replace(-1, None), rank=self.rank)
        return table.select(schema.KERNELS.names()).cast(schema.KERNELS)

    def _rank_row(self, trace: Trace) -> dict[str, Any]:
        spans = [span for same in trace.spans.values() for span in same]
        on_host = (span for span in spans if span.kind not in (Kind.COMMUNICATION, Kind.LIBRARY, Kind.WINDOW))
        return {
            "rank": self.rank,
            "host": trace.host,
            "pid": next((count_of(span.thread[0]) for span in on_host), None),
            "state": "closed",
            "start_ns": min(span.start for span in spans) + trace.base_ns if spans else None,
            "end_ns": max(span.end for span in spans) + trace.base_ns if spans else None,
            **{
                f"{how}_{what}": 0
                for how in ("dropped", "lost")
                for what in ("collectives", "redistributions")
            },
            "path": clean(str(trace.path)),
        }


def _times(call: Call, trace: Trace) -> dict[str, Any]:
    """A kernel's times, or else those of a backend that works on the host."""
    on_host = [span for span in call.backend if span.name.startswith(("gloo", "mpi"))]
    is_users = call.op == "custom" and not call.backend and call.span.kind is not Kind.SYMMETRIC
    if call.span.name == "c10d::monitored_barrier_" or is_users:
        on_host = [call.span]
    spans = call.kernels or on_host
    if not spans:
        return {"done_exact": False}
    start, end = min(span.start for span in spans), max(span.end for span in spans)
    times = {"start_ns": start + trace.base_ns, "done_ns": end + trace.base_ns, "status": "done"}
    # Computation lies between a fused operator's kernels, and between the calls of a fallback.
    is_bound = len(call.fallbacks) > 1 if call.fallbacks else is_fused(call.span.name)
    if call.kernels:
        devices = (count_of(kernel.arguments.device) for kernel in call.kernels)
        name = next((f"cuda:{device}" for device in devices if device is not None), None)
        return {
            **times,
            "done_exact": not is_bound,
            "device_ns": None if is_bound else end - start,
            "device": name,
        }
    # Gloo ends the span of a send or a receive only when it is waited for.
    return {
        **times,
        "done_exact": call.op not in ("send", "recv") and not is_bound,
        "device": None if trace.has_devices else "cpu",
    }


class _Steps:
    def __init__(self, trace: Trace) -> None:
        spans = sorted(trace.spans[Kind.STEP], key=lambda span: span.start)
        self.starts, self._ends = [span.start for span in spans], [span.end for span in spans]
        self._numbers = [int(span.name.partition("#")[2]) for span in spans]
        # What other threads issue between two steps belongs to the earlier one.
        self._ends[:-1] = self.starts[1:]
        self.rows = [
            {
                "step": number,
                "start_ns": span.start + trace.base_ns,
                "end_ns": span.end + trace.base_ns,
                "complete": True,
            }
            for number, span in zip(self._numbers, spans, strict=True)
        ]

    def at(self, time: int | None) -> int | None:
        index = -1 if time is None else bisect_right(self.starts, time) - 1
        return self._numbers[index] if time is not None and index >= 0 and time <= self._ends[index] else None

    def at_each(self, times: np.ndarray) -> np.ndarray:
        """The same, with -1 for None."""
        index = np.searchsorted(np.array(self.starts, np.int64), times, side="right") - 1
        return np.where(times <= np.array([*self._ends, 0])[index], np.array([*self._numbers, -1])[index], -1)


class _Surroundings:
    """Finds the scopes around spans, which must be asked about in the order of their starts."""

    def __init__(self, trace: Trace) -> None:
        self._upcoming: dict[Thread, list[Span]] = defaultdict(list)
        for span in sorted(trace.spans[Kind.SCOPE], key=lambda span: (-span.start, span.end)):
            self._upcoming[span.thread].append(span)
        self._open: dict[Thread, list[Span]] = {}
        self._last_reducer: dict[Thread, int] = {}

    def at(self, span: Span) -> list[Span]:
        """Outermost first."""
        upcoming, around = self._upcoming[span.thread], self._open.setdefault(span.thread, [])
        while upcoming and upcoming[-1].start <= span.start:
            scope = upcoming.pop()
            if scope.name.startswith(scopes.REDUCER):
                self._last_reducer[span.thread] = scope.start
            else:
                around.append(scope)
        around[:] = [scope for scope in around if span.start < scope.end or span.end <= scope.end]
        return around

    def follows_reducer(self, span: Span) -> bool:
        """Whether DDP's reducer has worked in the autograd node around the span last asked about."""
        nodes = [scope for scope in self._open.get(span.thread, ()) if scope.name.startswith(scopes.AUTOGRAD)]
        reducer = self._last_reducer.get(span.thread)
        return bool(nodes) and reducer is not None and reducer >= nodes[-1].start


def _thread_id(span: Span) -> int | None:
    return count_of(span.thread[1], below=1 << 32)


def _table(columns: pl.Schema, rows: Iterable[dict[str, Any]]) -> pl.DataFrame:
    """In batches: a row takes ten times more memory as a dictionary than in a table."""
    rows, batches = iter(rows), []
    while batch := list(islice(rows, _BATCH_ROWS)):
        batches.append(schema.from_rows(columns, batch))
    return pl.concat(batches) if batches else columns.to_frame()
