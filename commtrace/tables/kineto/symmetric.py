"""Joins each symmetric memory operator with the kernels that it launched and the c10d calls inside it."""

from bisect import bisect_right
from collections import defaultdict

import numpy as np

from commtrace.tables.kineto.calls import Call, begins_inside
from commtrace.tables.kineto.events import Kind, Span, Thread, Trace
from commtrace.tables.kineto.names import is_fused, op_of


class SymmetricOperators:
    """Of those that communicate, the outermost: one that runs inside another is a part of it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_thread: dict[Thread, list[Call]] = defaultdict(list)
        for span in sorted(trace.spans[Kind.SYMMETRIC], key=lambda span: (span.start, -span.end)):
            calls = self._by_thread[span.thread]
            if not calls or not begins_inside(span, calls[-1].span):
                calls.append(Call(span, op_of(span.name)))
        # Names cannot tell all their kernels from computation, but the times of the launches can.
        self._kernels: dict[int, list[Span]] = defaultdict(list)  # by the `id` of the call
        self.launched: set[int] = set()  # correlation ids
        self.communicating: set[int] = set()  # those of them that `absorb` finds to be no computation
        if self._by_thread:
            self._claim_kernels()

    def absorb(self, others: list[Call]) -> list[Call]:
        """All calls in order of issue. One inside an operator is its fallback, and has no row of its own."""
        if not self._by_thread:
            return others
        calls = [call for own in self._by_thread.values() for call in own]
        for other in others:
            if owner := self._at(other.span.thread, other.span.start):
                owner.fallbacks += (other,)
            else:
                calls.append(other)
        for call in calls:
            if call.fallbacks:
                call.record = next((inner.record for inner in call.fallbacks if inner.record), None)
                call.backend = tuple(span for inner in call.fallbacks for span in inner.backend)
                call.kernels = tuple(span for inner in call.fallbacks for span in inner.kernels)
            elif kernels := self._kernels.get(id(call)):
                call.kernels = tuple(kernels)
                if not is_fused(call.span.name):
                    self.communicating.update(kernel.correlation or -1 for kernel in kernels)
        return sorted(calls, key=lambda call: call.issue)

    def _at(self, thread: Thread, time: int) -> Call | None:
        calls = self._by_thread.get(thread, [])
        index = bisect_right(calls, time, key=lambda call: call.span.start) - 1
        return calls[index] if index >= 0 and time <= calls[index].span.end else None

    def _claim_kernels(self) -> None:
        correlations, _, starts, ends = self._trace.kernels()
        threads, launches = self._trace.launches(correlations)
        known = list(self._trace.threads)
        named = {
            kernel.correlation: kernel
            for kind in (Kind.COMMUNICATION, Kind.LIBRARY)
            for kernel in self._trace.spans[kind]
        }
        columns = (
            column[threads >= 0].astype(np.int64)
            for column in (correlations, threads, launches, starts, ends)
        )
        for correlation, thread, launch, start, end in zip(*(c.tolist() for c in columns), strict=True):
            if owner := self._at(known[thread], launch):
                unnamed = Span(Kind.COMPUTATION, "", known[thread], start, end, correlation=correlation)
                self._kernels[id(owner)].append(named.get(correlation, unnamed))
                self.launched.add(correlation)
