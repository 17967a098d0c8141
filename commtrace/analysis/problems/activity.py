"""What a rank that makes no calls is doing, by its CPU time, its I/O and its stacks."""

import re
from dataclasses import dataclass

import polars as pl

from commtrace.tables.schema import STALL_FRAMES, STALL_SAMPLES

SECOND = 10**9
_WINDOW_NS = 5 * SECOND
# A loop that polls, and logs that it is waiting, stays below both.
_LEAST_CPU_SHARE = 0.02
_LEAST_BYTES_A_SECOND = 10_000
_LEAST_PROCESS_SHARE = 0.25
_LONGEST_IO_NS = 600 * SECOND  # NCCL's default timeout
_MOVING_FACTOR = 10
_SLOW_FUNCTION = re.compile(
    r"checkpoint|ckpt|evaluat|validation|(^|_)(save|compile|eval)($|_)|^_?validate$", re.IGNORECASE
)
_SLOW_LIBRARY = re.compile(r"torch/(serialization|distributed/checkpoint/|_inductor/.*(compile|codecache))")
# Whom a thread waits for inside these. Their work does not show in the rank's own CPU time or I/O.
_HELPERS = {
    "its data loader's workers": re.compile(r"dataloader\.py:\d+ _try_get_data$"),
    "a worker or a child process": re.compile(r"/(subprocess|(multiprocessing|concurrent/futures)/\w+)\.py:"),
    "a server": re.compile(r"/(socket|ssl)\.py:"),
}


@dataclass(frozen=True)
class Activity:
    """Over its last few seconds. The figures are None where the journal has no samples."""

    cpu_share: float | None = None
    read_rate: float | None = None  # in bytes a second
    write_rate: float | None = None
    moves: bool = False  # its last two stacks differ by more than the innermost line
    slow_function: str | None = None  # one on its stack that is known to take long
    helper: str | None = None  # whom it waits for, outside the job's ranks
    is_leaving: bool = False  # inside destroy_process_group, so it will make no more calls

    @classmethod
    def of(cls, samples: pl.DataFrame | None, frames: pl.DataFrame | None, since_ns: int) -> "Activity":
        """From one rank's rows, of which those before `since_ns` belong to an earlier stall."""
        recent = pl.col("time_ns") >= since_ns
        samples = STALL_SAMPLES.to_frame() if samples is None else samples.filter(recent)
        frames = STALL_FRAMES.to_frame() if frames is None else frames.filter(recent)
        stacks = frames.sort("time_ns", maintain_order=True).partition_by("time_ns")[-2:]
        last = stacks[-1].select("function", "source", "is_user").rows() if stacks else []
        slow = (
            function
            for function, source, is_user in last
            if (_SLOW_FUNCTION.search(function or "") if is_user else _SLOW_LIBRARY.search(source or ""))
        )
        return cls(
            *_rates(samples),
            moves=len(stacks) == 2 and _place(stacks[0]) != _place(stacks[1]),
            slow_function=next(slow, None),
            helper=_helper(stacks[-1]) if stacks else None,
            is_leaving=any(function == "destroy_process_group" for function, *_ in last),
        )

    @property
    def moves_data(self) -> bool:
        return (self.read_rate or 0) + (self.write_rate or 0) >= _LEAST_BYTES_A_SECOND

    @property
    def computes(self) -> bool:
        return (self.cpu_share or 0) >= _LEAST_CPU_SHARE

    def allowance_ns(self, stall_limit_ns: int) -> int:
        """How long the rank may go on like this. A loop that spins uses the CPU too, so that earns least."""
        if self.moves_data:
            return max(_LONGEST_IO_NS, _MOVING_FACTOR * stall_limit_ns)
        if self.moves and self.computes:
            return _MOVING_FACTOR * stall_limit_ns
        is_unmeasured = self.moves and self.cpu_share is None
        return stall_limit_ns if self.computes or self.slow_function or self.helper or is_unmeasured else 0

    def describe(self) -> str | None:
        """Such as `is writing 52.0 MB/s and using 40% of a core`."""
        rates = {"reading": self.read_rate or 0, "writing": self.write_rate or 0}
        verb, rate = max(rates.items(), key=lambda item: item[1])
        doings = [f"{verb} {rate / 1e6:,.{1 if rate >= 1e6 else 2}f} MB/s"] * self.moves_data
        if self.computes:
            doings.append(f"using {self.cpu_share:.0%} of a core")
        elif self.helper and not doings:
            doings.append(f"waiting for {self.helper}")
        if doings:
            return "is " + " and ".join(doings)
        return None if self.cpu_share is None else "is idle: it uses no CPU time and does no I/O"

    def excuse(self) -> str:
        """Why it has an allowance."""
        if self.moves_data or self.computes or self.helper:
            return f"it {self.describe()}"
        return f"{self.slow_function} may take long" if self.slow_function else "its stack changes"


def _rates(samples: pl.DataFrame) -> tuple[float | None, float | None, float | None]:
    time = pl.col("time_ns")
    # The sample before the last counts however old it is.
    first = pl.min_horizontal(time.max() - _WINDOW_NS, time.unique().top_k(2).min())
    samples = samples.filter(time >= first)
    if samples["time_ns"].n_unique() < 2:
        return None, None, None
    names = "cpu_ns", "read_bytes", "written_bytes"
    used = samples.group_by("thread").agg(pl.col(name).max() - pl.col(name).min() for name in names)
    span = samples.select(time.max() - time.min()).item()

    process, main = (used.filter(pl.col("thread").is_null() == is_whole) for is_whole in (True, False))
    cpu, read, written = (float((process if process.height else main)[name].sum()) / span for name in names)
    # The whole process includes the backend's pollers, so little of its CPU time says nothing.
    if main.height and cpu < _LEAST_PROCESS_SHARE:
        cpu = float(main["cpu_ns"].sum()) / span
    return cpu, read * SECOND, written * SECOND


def _helper(frames: pl.DataFrame) -> str | None:
    """By the frames that the user's oldest thread has entered. Those around its code only launched it."""
    is_user = pl.col("is_user")
    thread = frames.filter(pl.col("thread") == pl.col("thread").filter(is_user).min())
    inside = thread.filter(pl.col("depth") < pl.col("depth").filter(is_user).min())
    places = [f"{source} {function}" for source, function in inside.select("source", "function").rows()]
    return next((who for who, pattern in _HELPERS.items() if any(map(pattern.search, places))), None)


def _place(frames: pl.DataFrame) -> set[tuple[object, ...]]:
    return set(frames.select("thread", "function", pl.when(pl.col("depth") > 0).then("source")).rows())
