"""Joins the events that describe one call: its operator, its record, its backend's span and its kernels."""

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator

import msgspec
import numpy as np

from commtrace.tables.kineto.events import NCCL_KERNEL, Kind, Span, Thread, Trace
from commtrace.tables.kineto.names import op_of, op_of_kernel

# NCCL records these too, but they are not collectives.
_BOOKKEEPING = {"wait", "init", "coalesced", "split", "abort", "destroy"}
_OUTERMOST_FIRST = {Kind.OPERATOR: 0, Kind.RECORD: 1, Kind.BACKEND: 2}
# How far back a kernel's or a worker's call is looked for. It keeps the work linear on odd traces.
_LOOK_BACK = 64


class Call(msgspec.Struct, gc=False):
    span: Span  # the outermost of its events
    op: str
    record: Span | None = None
    backend: tuple[Span, ...] = ()
    kernels: tuple[Span, ...] = ()
    launch: int | None = None  # for a kernel with no call on the host
    fallbacks: tuple["Call", ...] = ()  # the c10d calls inside a symmetric memory operator

    @property
    def issue(self) -> int:
        return self.span.start if self.launch is None else self.launch

    @property
    def operator(self) -> Span | None:
        return self.span if self.span.kind in (Kind.OPERATOR, Kind.SYMMETRIC) else None


def find_calls(trace: Trace, claimed: Container[int]) -> tuple[list[Call], int]:
    """The calls in the order they were issued, and the number of communication kernels that have none.

    Kernels whose correlation ids are `claimed` belong to symmetric memory's operators, and are left out.
    """
    calls, loose = _nest(trace.communication())
    calls += _join_workers(calls, loose)
    calls.sort(key=lambda call: call.span.start)
    orphans = list(_join_kernels(trace, calls, claimed))
    # A record with no metadata and no work inside is a wait.
    calls = [call for call in calls if call.operator or call.record or call.backend or call.kernels]
    for call in calls:
        if call.op == "custom" and not (call.operator or call.record):
            call.op = op_of(call.backend[0].name) if call.backend else op_of_kernel(call.kernels[0].name)

    # Graph replays and direct NCCL calls have only a kernel. One with no launch began before the trace.
    has_calls = bool(calls or trace.spans[Kind.SYMMETRIC])
    kept = [orphan for orphan in orphans if orphan.launch is not None or not has_calls]
    calls += kept
    calls.sort(key=lambda call: call.issue)
    return calls, len(orphans) - len(kept)


def unexplained_kernels(trace: Trace, calls: list[Call]) -> Counter[str]:
    """Other libraries' communication kernels that none of the `calls` launched, by name."""
    kernels, threads = trace.spans[Kind.LIBRARY], list(trace.threads)
    if not kernels:
        return Counter()
    by_thread = _by_thread(calls)
    launches = trace.launches(np.array([kernel.correlation or -1 for kernel in kernels], np.float64))
    return Counter(
        kernel.name
        for kernel, thread, time in zip(kernels, *(column.tolist() for column in launches), strict=True)
        if thread < 0 or _running(by_thread.get(threads[thread], []), time) is None
    )


def _nest(spans: list[Span]) -> tuple[list[Call], list[Span]]:
    """The calls that operators and records begin, and the backend's spans that lie in none of them."""
    calls, loose = [], []
    stacks: dict[Thread, list[Call]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: (span.start, _OUTERMOST_FIRST[span.kind])):
        name = span.arguments.collective
        if span.name.endswith(":coalesced") or (isinstance(name, str) and name in _BOOKKEEPING):
            continue
        stack = stacks[span.thread]
        while stack and not begins_inside(span, stack[-1].span):
            stack.pop()
        record = span if span.kind is Kind.RECORD and isinstance(name, str) else None
        if span.kind is Kind.OPERATOR or (span.kind is Kind.RECORD and not stack):
            op = op_of(span.name if span.kind is Kind.OPERATOR else name if record else "")
            calls.append(Call(span, op, record))
            stack.append(calls[-1])
        elif span.kind is Kind.RECORD:
            stack[-1].record = stack[-1].record or record  # NCCL's barrier holds an all-reduce's too
        elif stack:
            stack[-1].backend += (span,)
        else:
            loose.append(span)
    return calls, loose


def begins_inside(span: Span, outer: Span) -> bool:
    """Old traces count whole microseconds, so a span can begin at the very end of the one that holds it."""
    return span.start < outer.end or span.end <= outer.end


def _join_workers(calls: list[Call], spans: list[Span]) -> Iterator[Call]:
    """Gives each span of Gloo's worker threads to the oldest call that awaits it, and yields the others.

    Gloo runs a reduce-scatter as one or more all-reduces.
    """
    upcoming = deque(call for call in calls if call.operator and not call.backend)
    waiting: dict[str, deque[Call]] = defaultdict(lambda: deque(maxlen=16 * _LOOK_BACK))
    scattering: Call | None = None
    for span in spans:
        while upcoming and upcoming[0].span.start <= span.start:
            call = upcoming.popleft()
            waiting["all_reduce" if call.op == "reduce_scatter" else call.op].append(call)
        op = op_of(span.name)
        queue = waiting["all_reduce" if op == "reduce_scatter" else op]
        owner = None if span.name.startswith("nccl") else _awaiting(queue, span)
        if owner is not None:
            queue.remove(owner)
            scattering = owner if owner.op == "reduce_scatter" else scattering
        elif op == "all_reduce" and span.name.startswith("gloo"):
            owner = scattering
        if owner is None:
            yield Call(span, op, backend=(span,))
        else:
            owner.backend += (span,)


def _awaiting(queue: deque[Call], span: Span) -> Call | None:
    """Groups have their own workers, which overtake each other. Shapes, if recorded, tell calls apart."""
    shapes = span.arguments.input_shapes
    if len(queue) > 1 and isinstance(shapes, list) and shapes:
        for _, call in zip(range(_LOOK_BACK), queue, strict=False):
            inputs = call.span.arguments.input_shapes
            if isinstance(inputs, list) and (shapes in inputs or shapes[0] in inputs):
                return call
    return queue[0] if queue else None


def _join_kernels(trace: Trace, calls: list[Call], claimed: Container[int]) -> Iterator[Call]:
    """Gives each communication kernel to the call that launched it, and yields a call for each other one.

    The launch's time and thread decide. `External id` is only the fallback: old traces fill it wrongly.
    """
    kernels = sorted(trace.spans[Kind.COMMUNICATION], key=lambda kernel: kernel.start)
    if not kernels:
        return
    threads = list(trace.threads)
    launches = trace.launches(np.array([kernel.correlation or -1 for kernel in kernels], np.float64))
    by_thread, by_id = _by_thread(calls), {}
    for call in calls:
        by_id.update({span.external_id: call for span in (call.span, call.record, *call.backend) if span})

    unowned = []
    for kernel, thread, time in zip(kernels, *(column.tolist() for column in launches), strict=True):
        # Some versions give launches another id for the thread than they give its operators.
        neighbours = by_thread.get(threads[thread], calls) if thread >= 0 else []
        owner = _running(neighbours, time)
        if owner is None and kernel.external_id not in (None, kernel.correlation):
            owner = by_id.get(kernel.external_id)
        if owner is not None:
            owner.kernels += (kernel,)
        elif kernel.correlation not in claimed:
            unowned.append((kernel, neighbours, time if thread >= 0 else None))

    for kernel, neighbours, time in sorted(unowned, key=lambda launch: launch[2] or 0):
        may_be_batch = kernel.correlation not in trace.graph_launches and NCCL_KERNEL.match(kernel.name)
        batch = _batch(neighbours, time) if time is not None and may_be_batch else []
        for call in batch:
            call.kernels = (kernel,)
        if not batch:
            name = kernel.arguments.collective
            record = kernel if isinstance(name, str) else None
            op = op_of(name) if record else op_of_kernel(kernel.name)
            yield Call(kernel, op, record, kernels=(kernel,), launch=time)


def _by_thread(calls: list[Call]) -> dict[Thread, list[Call]]:
    by_thread = defaultdict(list)
    for call in calls:
        by_thread[call.span.thread].append(call)
    return by_thread


def _running(calls: list[Call], time: int) -> Call | None:
    """The innermost of a thread's calls that it was in at `time`."""
    return next((call for call in _latest(calls, time) if time <= call.span.end), None)


def _latest(calls: list[Call], time: int, limit: int = _LOOK_BACK) -> Iterator[Call]:
    """The calls that began by `time`, latest first."""
    end = bisect_right(calls, time, key=lambda call: call.span.start)
    return (calls[index] for index in range(end - 1, max(end - limit, 0) - 1, -1))


def _batch(calls: list[Call], time: int) -> list[Call]:
    """Coalesced calls launch nothing themselves: one kernel, launched after the last, does them all."""
    batch: list[Call] = []
    for call in _latest(calls, time, limit=len(calls)):
        if call.kernels or any(span.name.startswith("gloo") for span in call.backend):
            break
        if call.operator or call.record:
            if batch and _family(call) != _family(batch[0]):
                break
            batch.append(call)
    return batch


def _family(call: Call) -> str:
    return "send" if call.op == "recv" else call.op
