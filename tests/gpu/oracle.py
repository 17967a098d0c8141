"""Holds a rank's rows to the mock's log."""

import itertools
import operator
from collections import deque
from dataclasses import dataclass

from tests.support.generated_runs import MS

# What the mock takes to set a communicator up.
SET_UP_NS = 100 * MS


@dataclass
class Pair:
    row: dict
    kernel: dict
    is_first_of_its_communicator: bool

    @property
    def true_ns(self):
        return self.kernel["end_ns"] - self.kernel["start_ns"]

    @property
    def tolerance_ns(self):
        return 0.05 * self.true_ns + MS

    @property
    def error_ns(self):
        return self.row["device_ns"] - self.true_ns

    @property
    def host_delay_ns(self):
        """How long an idle stream may have waited for the host between an event and the kernel.

        On a busy machine that can be any length, and no event could tell it from the kernel's own time. It is
        zero for a call that the host had queued before the stream came to it, as most are.
        """
        row, kernel = self.row, self.kernel
        if kernel["replayed"]:
            return 0
        before = kernel["launch_ns"] - row["issue_ns"] if kernel["start_ns"] == kernel["launch_ns"] else 0
        if self.is_first_of_its_communicator and before > SET_UP_NS:
            before -= SET_UP_NS
        return before + max(0, row["issue_ns"] + row["blocked_ns"] - kernel["end_ns"])

    def is_within_tolerance(self):
        if self.row["device_ns"] is None:
            return False
        return -self.tolerance_ns <= self.error_ns <= self.tolerance_ns + self.host_delay_ns

    def __repr__(self):
        row = self.row
        return f"{row['op']} {row['id']}: device_ns is {row['device_ns']}, and the kernel took {self.true_ns}"


def pair_up(rows, logged):
    """Each row with its kernel, by their order. The rows of a batch share one."""
    kernels = deque(list(calls) for _, calls in itertools.groupby(logged, operator.itemgetter("launch")))
    rows, pairs, communicators = deque(rows), [], set()
    while rows and kernels:
        calls = kernels.popleft()
        # The newer backend launches a kernel for each tensor of a coalesced all-reduce.
        while rows[0]["operator"] == "c10d::allreduce_coalesced_" and _bytes(calls) < rows[0]["in_bytes"]:
            calls += kernels.popleft()
        is_first = calls[0]["communicator"] not in communicators
        communicators.add(calls[0]["communicator"])
        for call in calls if rows[0]["op"] in ("send", "recv") else calls[:1]:
            pairs.append(Pair(rows.popleft(), call | {"end_ns": calls[-1]["end_ns"]}, is_first))
    assert not rows, f"{len(rows)} rows have no kernel"
    assert not kernels, f"{len(kernels)} kernels have no row"
    return pairs


def _bytes(calls):
    return sum(call["bytes"] for call in calls)
