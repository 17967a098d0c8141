"""What tracing adds to a job, beside torch.profiler, CommDebugMode, torch's DebugMode and Flight Recorder.

    python benchmarks/overhead.py [calls] [step] [gloo] [nccl] [idle] [size] [--rounds N]

commtrace runs as it does by default: the journal on disk, with module, phase and source line.
"""

import argparse
import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from _calls import fake_world, standard_calls
from _steps import STEPS
from _timing import ROUNDS, Variant, median_microseconds, nanoseconds_a_call, sample_microseconds
from rich.console import Console
from rich.table import Column, Table
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._debug_mode import DebugMode

import commtrace

PEERS: dict[str, Variant] = {
    "torch.profiler": partial(torch.profiler.profile, record_shapes=True),
    "CommDebugMode": CommDebugMode,
    "DebugMode": DebugMode,
}
# A ratio of 1.01 needs more rounds to show than the peers' do.
FINE_ROUNDS = 5
# The journal grows by 372 redistributions at a time. Shorter rounds would leave that cost out of the median.
CALLS_A_ROUND = 380
STEPS_A_ROUND = 6
PROCESSES = 3
RATIOS = ("Ratio", "Noise", "First step")
# Each call, and one that never reaches the tracer's kernels.
IDLE = {"dist.all_reduce": "t + t", "redistribute, S(0) to R": "DTensor add, no communication"}


@contextmanager
def traced() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, commtrace.trace(folder):
        yield Path(folder)


@contextmanager
def traced_without_mapping() -> Iterator[None]:
    """As on a network file system."""
    with mock.patch.dict(os.environ, COMMTRACE_MMAP="0"), traced():
        yield


def show(title: str, headings: list[str], rows: list[list[str]]) -> None:
    table = Table(
        headings[0], *(Column(name, justify="right") for name in headings[1:]), title=title, box=None
    )
    for row in rows:
        table.add_row(*row)
    Console(width=140).print(table)


def measure(
    call: Callable[[], object],
    rounds: int,
    repeats: int = CALLS_A_ROUND,
    peer_repeats: int | None = None,
    peers: Sequence[str] = tuple(PEERS),
    ours: Variant = traced,
) -> dict[str, float]:
    # Untraced twice: the second shows how far from 1 the method's own noise is.
    variants = {"plain": nullcontext, "ours": ours, "again": nullcontext}
    fine = sample_microseconds(call, variants, FINE_ROUNDS * rounds, repeats)
    pairs = {key: list(zip(fine[key], fine["plain"], strict=True)) for key in ("ours", "again")}
    ratio = {key: statistics.median(time / plain for time, plain in pair) for key, pair in pairs.items()}
    variants = {"plain": nullcontext, **{peer: PEERS[peer] for peer in peers}}
    coarse = median_microseconds(call, variants, rounds, peer_repeats)
    return {
        "Untraced": statistics.median(fine["plain"]),
        "Ratio": ratio["ours"],
        "Noise": ratio["again"],
        "commtrace": statistics.median(time - plain for time, plain in pairs["ours"]),
        **{peer: coarse[peer] - coarse["plain"] for peer in peers},
    }


def report(name: str, figures: dict[str, float]) -> None:
    print(json.dumps([name, figures]))


def in_fresh_process(part: str, rounds: int, **environment: str) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, part, f"--rounds={rounds}"]
    # Kineto would print two lines for each round of the profiler.
    environment = {**os.environ, "KINETO_LOG_LEVEL": "6", **environment}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def across_processes(part: str, rounds: int, environments: Sequence[Mapping[str, str]] = ({},)) -> None:
    """Where a process's code and data happen to lie moves its ratio by more than the noise within it."""
    samples = defaultdict(list)
    for environment in list(environments) * PROCESSES:
        for line in in_fresh_process(part, rounds, **environment).communicate()[0].splitlines():
            name, figures = json.loads(line)
            samples[name].append(figures)
    columns = list(dict.fromkeys(key for runs in samples.values() for key in runs[0]))
    rows = []
    for name, runs in samples.items():
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        cells = [
            f"{medians[key]:,.{3 if key in RATIOS else 1}f}" if key in medians else "" for key in columns
        ]
        ratios = sorted(run["Ratio"] for run in runs)
        rows.append([name, f"{ratios[0]:.3f}-{ratios[-1]:.3f}", *cells])
    show(f"Microseconds added; medians of {PROCESSES} processes", ["Call", "Range", *columns], rows)


def _calls_process(rounds: int) -> None:
    with standard_calls() as standard:
        for name, call in standard.items():
            report(name, measure(call, rounds))
        unmapped = measure(standard["dist.all_reduce"], rounds, ours=traced_without_mapping)
        report("dist.all_reduce, not mapped", unmapped)


def calls(rounds: int) -> None:
    across_processes("_calls_process", rounds)


def _step_process(rounds: int) -> None:
    name = os.environ["STEP"]
    with STEPS[name]() as train:
        # Compiling and other set-up are traced, as in a real job, and not timed.
        with traced():
            train()
        figures = measure(train, rounds // 2 + 1, STEPS_A_ROUND, peer_repeats=1, peers=["torch.profiler"])
        first = median_microseconds(train, {"plain": nullcontext, "ours": traced}, rounds // 4 + 1, repeats=1)
    report(name, {**figures, "First step": first["ours"] / first["plain"]})


def step(rounds: int) -> None:
    across_processes("_step_process", rounds, [{"STEP": name, "GLOO_SOCKET_IFNAME": "lo"} for name in STEPS])


def _gloo_rank(rounds: int) -> None:
    """Flight Recorder is switched on for a whole process, so it is compared across jobs. Each has one rank,
    because Gloo spins while it waits for a peer, and that drowns the difference."""
    # On one core, since where the scheduler puts the workers matters more than either tool.
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    all_reduce = partial(dist.all_reduce, torch.zeros(64))
    # Every thread's time, since Gloo's workers complete the calls, and do Flight Recorder's bookkeeping.
    samples: dict[Variant, list[float]] = {nullcontext: [], traced: []}
    gc.freeze()
    for _ in range(rounds):
        for variant, times in samples.items():
            with variant():
                for count in (5, 200):
                    start = time.process_time_ns()
                    for _ in range(count):
                        all_reduce()
                times.append((time.process_time_ns() - start) / count / 1000)
    print(*map(statistics.median, samples.values()))
    dist.destroy_process_group()


def gloo(rounds: int) -> None:
    times: dict[str, list[list[float]]] = {"0": [], "2000": []}
    for entries in list(times) * 3:
        job = in_fresh_process("_gloo_rank", rounds, TORCH_FR_BUFFER_SIZE=entries, GLOO_SOCKET_IFNAME="lo")
        times[entries].append([float(word) for word in job.communicate()[0].split()])
    plain = statistics.median(untraced for untraced, _ in times["0"])
    ours = statistics.median(with_ours - untraced for untraced, with_ours in times["0"])
    recorder = statistics.median(untraced for untraced, _ in times["2000"]) - plain
    row = ["dist.all_reduce", *(f"{value:.1f}" for value in (plain, ours, recorder))]
    show("Microseconds of CPU added on Gloo", ["Call", "Untraced", "commtrace", "Flight Recorder"], [row])


def _nccl_process(rounds: int) -> None:
    """The calling thread's time on one rank, whose collectives only copy."""
    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore(), device_id=0)
    tensor, output = torch.ones(64, device="cuda"), torch.empty(64, device="cuda")
    gather = partial(dist.all_gather_into_tensor, output, tensor)
    calls = {"NCCL all-gather": gather, "NCCL all-gather and wait()": lambda: gather(async_op=True).wait()}
    for name, call in calls.items():
        report(name, measure(call, rounds, peers=["torch.profiler"]))
    dist.destroy_process_group()


def nccl(rounds: int) -> None:
    if torch.cuda.is_available():
        across_processes("_nccl_process", rounds)
    else:
        print("There is no GPU, so NCCL is not measured.")


def _idle_process(rounds: int) -> None:
    """The kernels cannot be removed, so before and after cannot be interleaved. A call that never reaches
    them is timed beside each, to cancel drift."""
    with standard_calls() as standard:

        def microseconds(name: str) -> float:
            return nanoseconds_a_call(standard[name], 100) / 1000

        def times(name: str) -> tuple[float, float]:
            pairs = [(microseconds(name), microseconds(IDLE[name])) for _ in range(FINE_ROUNDS * rounds)]
            return statistics.median(own for own, _ in pairs), statistics.median(a / b for a, b in pairs)

        gc.freeze()
        before = {name: times(name) for name in IDLE}
        with traced():
            standard["dist.all_reduce"]()
        for name, (time_before, relative) in before.items():
            print(f"{name};{time_before:.2f};{time_before * (times(name)[1] / relative - 1):.2f}")


def idle(rounds: int) -> None:
    rows = [
        line.split(";") for line in in_fresh_process("_idle_process", rounds).communicate()[0].splitlines()
    ]
    show("Microseconds added after the tracer has exited", ["Call", "Never traced", "Added"], rows)


def size(rounds: int) -> None:
    def resident() -> str:
        return f"{int(Path('/proc/self/statm').read_text().split()[1]) * resource.getpagesize() / 1e6:.1f}"

    rows, made = [], 0
    with fake_world(8), traced() as folder:
        tensor = torch.ones(8, 8)
        for count in (10_000, 100_000, 1_000_000):
            for _ in range(count - made):
                dist.all_reduce(tensor)
            made = count
            (journal,) = folder.iterdir()
            rows.append([f"{count:,}", f"{journal.stat().st_size / count:.1f}", resident()])
    show("Size", ["Collectives", "Journal bytes each", "Resident MB"], rows)


def main() -> None:
    children = (_calls_process, _step_process, _gloo_rank, _nccl_process, _idle_process)
    parts = {part.__name__: part for part in (calls, step, gloo, nccl, idle, size, *children)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=[name for name in parts if not name.startswith("_")])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.parts:
        if name not in parts:
            parser.error(f"there is no part named {name}")
        parts[name](arguments.rounds)


if __name__ == "__main__":
    main()
