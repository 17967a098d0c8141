"""One rank of the job that `predictions` records: python -m benchmarks._paced_job FOLDER PLATFORM LAYOUT...

It trains each layout in every variant, and leaves the journals in FOLDER/PLATFORM-LAYOUT/VARIANT/ROUND.
Beside them, measured.json has each rank's steps by the job's own clock.
"""

import inspect
import itertools
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import commtrace
from benchmarks._paced_models import LAYOUTS, Pace

# The variants take turns, so that a change in the machine's load falls on all of them.
_ROUNDS, _STEPS, _WARM_UP_STEPS = 3, 6, 1
_FAULTY_RANK = 1
_FLOATS_A_MIB = 2**18


@dataclass(frozen=True)
class _Variant:
    megabits: int = 400
    late_seconds: float = 0  # before the faulty rank's forward
    slowness: float = 1  # of the faulty rank's computation
    is_spread: bool = False  # all ranks share that extra computation equally
    has_exposed_call: bool = True
    has_hidden_call: bool = True


_VARIANTS = {
    "late": _Variant(late_seconds=0.08),
    "slow": _Variant(slowness=1.6),
    "base": _Variant(),
    "fast_links": _Variant(megabits=800),
    "no_exposed": _Variant(has_exposed_call=False),
    "no_hidden": _Variant(has_hidden_call=False),
}
# Where no rank shares the faulty one's stage, its extra work looks like layers, which can only be moved.
_VARIANTS_OF_PP = {"spread": _Variant(slowness=1.6, is_spread=True)}


def _exposed_call(tensor):
    dist.all_reduce(tensor)


def _hidden_call(tensor, group):
    return dist.all_reduce(tensor, group=group, async_op=True)


def _source(function):
    return f"{Path(__file__).name}:{inspect.getsourcelines(function)[1] + 1}"


class _HostClock:
    def __init__(self):
        self._marks = []

    def mark(self):
        self._marks.append(time.perf_counter_ns())

    def intervals_ns(self):
        return [end - start for start, end in itertools.pairwise(self._marks)]


class _DeviceClock:
    """It lets the host run a step ahead of the device, and no further, as a full launch queue would."""

    def __init__(self):
        self._marks = []

    def mark(self):
        self._marks.append(torch.cuda.Event(enable_timing=True))
        self._marks[-1].record()
        if len(self._marks) > 1:
            self._marks[-2].synchronize()

    def intervals_ns(self):
        torch.cuda.synchronize()
        return [round(1e6 * start.elapsed_time(end)) for start, end in itertools.pairwise(self._marks)]


class _Training:
    def __init__(self, layout, device, side_group):
        self._pace = Pace(device)
        self._side_group = side_group
        model, self._forward_and_backward = LAYOUTS[layout](self._pace)
        self._optimizer = torch.optim.SGD(model.parameters(), lr=0)
        self._exposed = torch.zeros(2 * _FLOATS_A_MIB, device=device)
        self._hidden = torch.zeros(_FLOATS_A_MIB, device=device)

    def run(self, variant, steps):
        """The time of each step, in nanoseconds."""
        is_faulty = dist.get_rank() == _FAULTY_RANK
        share = 1 / dist.get_world_size() if variant.is_spread else is_faulty
        self._pace.slowness = 1 + (variant.slowness - 1) * share
        clock = _DeviceClock() if self._pace.device == "cuda" else _HostClock()
        clock.mark()
        for _ in range(steps):
            if is_faulty and variant.late_seconds:
                self._pace.spend(variant.late_seconds)
            self._step(variant)
            clock.mark()
        return clock.intervals_ns()

    def _step(self, variant):
        work = _hidden_call(self._hidden, self._side_group) if variant.has_hidden_call else None
        self._forward_and_backward()
        if work:
            work.wait()
        if variant.has_exposed_call:
            _exposed_call(self._exposed)
        self._optimizer.step()
        self._optimizer.zero_grad()


def _set_links(device, megabits):
    if device == "cuda":
        os.environ["MOCK_GPU_GBPS"] = str(megabits / 8000)
    else:
        subprocess.run([Path(__file__).with_name("hosts"), "--set", f"{megabits}mbit"], check=True)


def _record(training, variant, folder, control_group):
    dist.barrier(control_group)
    with commtrace.trace(folder):
        steps_ns = training.run(variant, _STEPS)
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, steps_ns[_WARM_UP_STEPS:], control_group)
    if dist.get_rank() == 0:
        measured = {
            "steps_ns": by_rank,
            "load": os.getloadavg()[0],
            "exposed_call": _source(_exposed_call),
            "hidden_call": _source(_hidden_call),
        }
        (folder / "measured.json").write_text(json.dumps(measured))


def main(folder, platform, *layouts):
    device = "cuda" if platform == "mock" else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    side_group, control_group = dist.new_group(), dist.new_group(backend="gloo")
    for layout in layouts:
        training = _Training(layout, device, side_group)
        _set_links(device, _Variant.megabits)
        training.run(_Variant(), _WARM_UP_STEPS)
        variants = _VARIANTS | (_VARIANTS_OF_PP if layout == "pp" else {})
        for number, (name, variant) in itertools.product(range(_ROUNDS), variants.items()):
            _set_links(device, variant.megabits)
            _record(training, variant, Path(folder, f"{platform}-{layout}", name, str(number)), control_group)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
