"""What tracing adds to a job, beside torch.profiler, CommDebugMode, torch's DebugMode and Flight Recorder.

    python benchmarks/overhead.py [calls] [step] [gloo] [idle] [size] [--rounds N]

commtrace runs as it does by default: the journal on disk, with module, phase and source line.
"""

import argparse
import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from _calls import fake_world, standard_calls, training_step
from _timing import ROUNDS, Variant, median_microseconds, sample_microseconds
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


@contextmanager
def traced() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, commtrace.trace(folder):
        yield Path(folder)


def show(title: str, headings: list[str], rows: list[list[str]]) -> None:
    table = Table(
        headings[0], *(Column(name, justify="right") for name in headings[1:]), title=title, box=None
    )
    for row in rows:
        table.add_row(*row)
    Console(width=120).print(table)


def compare(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    repeats: int | None = None,
    peer_repeats: int | None = None,
) -> None:
    rows = []
    for name, call in calls.items():
        # Untraced twice: the second shows how far from 1 the method's own noise is.
        variants = {"plain": nullcontext, "ours": traced, "again": nullcontext}
        fine = sample_microseconds(call, variants, FINE_ROUNDS * rounds, repeats)
        pairs = {key: list(zip(fine[key], fine["plain"], strict=True)) for key in ("ours", "again")}
        ratio = {key: statistics.median(time / plain for time, plain in pair) for key, pair in pairs.items()}
        added = statistics.median(time - plain for time, plain in pairs["ours"])
        coarse = sample_microseconds(call, {"plain": nullcontext, **PEERS}, rounds, peer_repeats)
        peers = [statistics.median(coarse[peer]) - statistics.median(coarse["plain"]) for peer in PEERS]
        cells = [f"{statistics.median(fine['plain']):,.1f}", f"{ratio['ours']:.3f}", f"{ratio['again']:.3f}"]
        rows.append([name, *cells, f"{added:,.2f}", *(f"{peer:,.1f}" for peer in peers)])
    show("Microseconds added to a call", ["Call", "Untraced", "Ratio", "Noise", "commtrace", *PEERS], rows)


def calls(rounds: int) -> None:
    with standard_calls() as standard:
        compare(standard, rounds)


def step(rounds: int) -> None:
    with training_step() as train:
        # CommDebugMode raises in a second step, so the peers get one a round.
        compare({"tp_sp.py step": train}, rounds, repeats=2, peer_repeats=1)


def in_fresh_process(part: str, rounds: int, **environment: str) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, part, f"--rounds={rounds}"]
    return subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True)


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


def _idle_process(rounds: int) -> None:
    """The kernels cannot be removed, so before and after cannot be interleaved. A call that never reaches
    them is timed beside each, to cancel drift."""
    with fake_world(8):
        tensor = torch.ones(8, 8)

        def relative_time() -> tuple[float, float]:
            pairs = [
                [
                    median_microseconds(call, {"": nullcontext}, rounds=1)[""]
                    for call in (partial(dist.all_reduce, tensor), partial(torch.add, tensor, tensor))
                ]
                for _ in range(rounds)
            ]
            return statistics.median(ours for ours, _ in pairs), statistics.median(a / b for a, b in pairs)

        before, relative_before = relative_time()
        with traced():
            dist.all_reduce(tensor)
        print(before, before * (relative_time()[1] / relative_before - 1))


def idle(rounds: int) -> None:
    before, added = map(float, in_fresh_process("_idle_process", rounds).communicate()[0].split())
    row = ["dist.all_reduce", f"{before:.2f}", f"{added:.2f}"]
    show("Microseconds added after the tracer has exited", ["Call", "Never traced", "Added"], [row])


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
    parts = {part.__name__: part for part in (calls, step, gloo, idle, size, _gloo_rank, _idle_process)}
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
