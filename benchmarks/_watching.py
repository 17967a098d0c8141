"""Runs `commtrace watch --json` as a user would, and a job beside it."""

import atexit
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks._watch_plans import Plan

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks._watched_jobs"])
# Starting a process polls all the others, and two threads must not read one exit status.
_PROCESSES = threading.Lock()


class Watch:
    """Each of `events` has the `time` at which its line came. `complaints` are the lines of stderr."""

    def __init__(self, folder: Path, *options: str) -> None:
        words = [sys.executable, "-m", "commtrace", "watch", str(folder), "--json", *options]
        # In a session of its own, as in a second terminal. Linux shares the cores out by session.
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(words, start_new_session=True, **pipes)
        atexit.register(self.process.terminate)
        self.process.stderr.readline()  # it has started
        self.events: list[dict] = []
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def _listen(self) -> None:
        for line in self.process.stdout:
            self.events.append(json.loads(line) | {"time": time.monotonic()})

    def usage(self) -> tuple[float, float]:
        """CPU seconds of all threads so far, and resident megabytes, of the child that does the work."""
        pid = self.process.pid
        (child,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        fields = Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()
        seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    def finish(self, seconds: float) -> list[str]:
        """What went wrong with it, if anything."""
        try:
            status = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.terminate()
            status = self.process.wait()
        self._listener.join()
        lines = [line for line in self.process.stderr.read().splitlines() if line.startswith("commtrace:")]
        return lines + [f"watch ended with status {status}"] * bool(status)


def _run_rank(plan: Plan, rank: int, folder: Path) -> None:
    from benchmarks._watched_jobs import run_rank

    os.setsid()  # as under torchrun
    run_rank(plan, rank, folder)


@contextmanager
def job(plan: Plan, folder: Path) -> Iterator[threading.Event]:
    """The event is set once it has ended. Like torchrun, this ends every rank once one has failed."""
    ranks = [_CONTEXT.Process(target=_run_rank, args=(plan, rank, folder)) for rank in range(plan.world_size)]
    over = threading.Event()

    def supervise() -> None:
        while not over.wait(0.1):
            with _PROCESSES:
                codes = [rank.exitcode for rank in ranks]
            if None not in codes or any(codes):
                break
        with _PROCESSES:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.join()
        over.set()

    with _PROCESSES:
        for rank in ranks:
            rank.start()
    supervisor = threading.Thread(target=supervise)
    supervisor.start()
    try:
        yield over
    finally:
        over.set()
        supervisor.join()


def machine_load() -> str:
    return f"load {os.getloadavg()[1]:.1f} over 5 minutes, on {os.cpu_count()} cores"
