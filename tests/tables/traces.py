"""Small traces in the shape that Kineto gives them. Times are microseconds after `BASE_NS`."""

import itertools
import json

BASE_NS = 1_750_000_000 * 10**9


def metadata(name, elements, received=None, *, group=("0", [0, 1]), dtype="Float", **more):
    """The arguments of a `record_param_comms` event. Those in `more` are spelled with underscores."""
    return {
        "Collective name": name,
        "dtype": dtype,
        "In msg nelems": elements,
        "Out msg nelems": elements if received is None else received,
        "In split size": "[]",
        "Out split size": "[]",
        "Process Group Name": group[0],
        "Process Group Ranks": str(group[1]),
        "Group size": len(group[1]),
        **{key.replace("_", " "): value for key, value in more.items()},
    }


class Trace:
    def __init__(self, rank=0, world_size=2, **top):
        self.events = []
        self.top = {"schemaVersion": 1, "deviceProperties": [{"id": 0}, {"id": 1}]}
        if rank is not None:
            self.top["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": world_size}
        self.top |= {"traceEvents": self.events, "baseTimeNanoseconds": BASE_NS, **top}
        self._ids = itertools.count(1)

    def span(self, name, ts, dur, arguments=None, *, cat="cpu_op", pid=10, tid=10):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur}
        self.events.append({**event, "args": {"External id": next(self._ids), **(arguments or {})}})
        return self.events[-1]

    def annotation(self, name, ts, dur, arguments=None, **where):
        return self.span(name, ts, dur, arguments, cat="user_annotation", **where)

    def kernel(
        self, name, ts, dur, *, launched=None, by="cudaLaunchKernel", tid=10, stream=7, arguments=None
    ):
        ids = {"correlation": 10**6 + next(self._ids)}
        if launched is not None:
            self.span(by, launched, 1, ids, cat="cuda_runtime", tid=tid)
        return self.span(
            name, ts, dur, {**ids, "device": 0, **(arguments or {})}, cat="kernel", pid=0, tid=stream
        )

    def nccl(self, operator, ts, record, kernel=None, *, tid=10):
        """A call of 10 microseconds, with all its events. `kernel` is its kernel's start and duration."""
        self.span(f"c10d::{operator}", ts, 10, tid=tid)
        self.span("record_param_comms", ts + 1, 8, record, tid=tid)
        self.annotation(f"nccl:{operator.strip('_')}", ts + 2, 6, tid=tid)
        if kernel:
            self.kernel("ncclDevKernel_Generic(args)", *kernel, launched=ts + 3, tid=tid, stream=20)

    def text(self, **options):
        return json.dumps(self.top, **options)

    def write(self, path):
        path.parent.mkdir(exist_ok=True)
        path.write_text(self.text())
        return path
