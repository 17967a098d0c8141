"""What `commtrace watch` costs while it follows generated journals that grow in real time.

    python -m benchmarks.watch_cost [--ranks 64] [--calls 200 2000] [--seconds 180] [--only plain|port]

CPU time is that of all the watch's threads, over stretches of 15 s after its window has filled. Then one rank
turns slow, and later stops. With `--port`, the metrics are scraped every 5 s, and their count is checked.
"""

import argparse
import socket
import statistics
import tempfile
import threading
import time
import urllib.request
from itertools import pairwise
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from benchmarks._watching import Watch, machine_load
from tests.support.live_journal import LiveJournal

US, MS, SECOND = 10**3, 10**6, 10**9
STEP_NS, LOADING_NS, SLOW_LOADING_NS = 500 * MS, 10 * MS, 260 * MS
RANKS_PER_HOST, LAYERS, CULPRIT = 8, 32, 5
FLUSH_SECONDS, WARM_UP_SECONDS, STRETCH_SECONDS, SCRAPE_SECONDS, PATIENCE_SECONDS = 0.25, 45, 15, 5, 60


class Job(threading.Thread):
    """A step is a fetch, an all-reduce over the world, and then blocking all-reduces within each host."""

    def __init__(self, folder: Path, ranks: int, calls_a_second: int) -> None:
        super().__init__(daemon=True)
        self.fault: str | None = None  # set it to slow, stuck or over
        self.began: dict[str | None, float] = {}  # when each fault took effect
        self.calls = 0
        self._count = calls_a_second * STEP_NS // SECOND
        self._chance = np.random.default_rng(0)
        self._journals, self._columns = [], []
        for rank in range(ranks):
            host, first = f"node{rank // RANKS_PER_HOST}", rank - rank % RANKS_PER_HOST
            about = {"host": host, "clock": host, "ranks_per_host": RANKS_PER_HOST, "job": "cost"}
            journal = LiveJournal(
                folder, rank, ranks, heartbeat_period_ns=500 * MS, size_limit=24 << 20, **about
            )
            local = range(first, min(first + RANKS_PER_HOST, ranks))
            world = journal.site("all_reduce", group=journal.group("0", range(ranks)))
            tensor = journal.site("all_reduce", group=journal.group(host, local), mesh_dim="tp")
            layers = [
                journal.context(module=f"layers.{n}", stack=[f"model.py:{n % 4}"]) for n in range(LAYERS)
            ]
            loop = journal.context(stack=["train.py:30"], phase="other")
            sites, contexts = np.full(self._count, tensor), np.resize(layers, self._count)
            sites[0], contexts[0] = world, loop
            self._journals.append(journal)
            self._columns.append({"site": sites, "context": contexts})

    def run(self) -> None:
        step, start = 0, time.monotonic_ns()
        while (fault := self.fault) not in ("stuck", "over"):
            self.began.setdefault(fault, start / SECOND)
            start = self._step(step, start, fault == "slow")
            step += 1
        self.began[fault] = start / SECOND
        self._hang(step, start)
        for journal in self._journals:
            journal.close()

    def _step(self, step: int, start: int, is_slow: bool) -> int:
        ranks, period = len(self._journals), (STEP_NS - LOADING_NS) // self._count
        loaded = start + LOADING_NS + self._chance.integers(0, 500 * US, ranks)
        loaded[CULPRIT] += (SLOW_LOADING_NS - LOADING_NS) * is_slow
        ends = loaded.max() + period * np.arange(1, self._count + 1)
        issues = ends - period // 4 - self._chance.integers(0, period // 10, (ranks, self._count))
        issues[:, 0] = loaded
        seq = np.append(step, step * (self._count - 1) + np.arange(self._count - 1))
        written = 0
        while written < self._count:
            time.sleep(min(FLUSH_SECONDS, max(ends[-1] - time.monotonic_ns(), 0) / SECOND))
            now = time.monotonic_ns()
            part = slice(written, written := int(ends.searchsorted(now)))
            for rank, journal in enumerate(self._journals):
                issue, done = issues[rank, part], ends[part] - self._chance.integers(0, 5 * US)
                columns = {name: values[part] for name, values in self._columns[rank].items()}
                times = {"issue_ns": issue, "done_ns": done, "wait_ns": issue, "blocked_ns": done - issue}
                journal.collectives(seq=seq[part], step=step, in_numel=1 << 16, **times, **columns)
                if written == self._count:
                    journal.span("data", start, loaded[rank], step=step, source="train.py:28")
                    journal.span("forward", ends[0], ends[-1], step=step, source="train.py:31")
                    journal.step(step, start, ends[-1])
                    spans = {"data_ns": loaded[rank] - start, "forward_ns": ends[-1] - ends[0]}
                    held = (ends - issues[rank]).sum()
                    journal.summaries(length_ns=[ends[-1] - start], calls=written, held_ns=held, **spans)
                    journal.store_summaries(now)
                journal.flush(now)
        self.calls += ranks * self._count
        return int(ends[-1])

    def _hang(self, step: int, start: int) -> None:
        for rank, journal in enumerate(self._journals):
            if rank != CULPRIT and self.fault == "stuck":
                columns = {name: values[0] for name, values in self._columns[rank].items()}
                call = {"seq": step, "step": step, "in_numel": 1 << 16, "status": "pending", "waiting": True}
                journal.collective(issue_ns=start + LOADING_NS, **call, **columns)
                self.calls += 1
        while self.fault == "stuck":
            time.sleep(FLUSH_SECONDS)
            for journal in self._journals:
                journal.flush(time.monotonic_ns())


class Scraper(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.text = ""

    def run(self) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while True:
            time.sleep(SCRAPE_SECONDS)
            try:
                self.text = direct.open(f"http://127.0.0.1:{self.port}/metrics").read().decode()
            except OSError:
                return

    def calls(self) -> int:
        families = {family.name: family for family in text_string_to_metric_families(self.text)}
        return int(sum(sample.value for sample in families["commtrace_calls"].samples))


def seconds_until_named(job: Job, watch: Watch, fault: str, kinds: tuple[str, ...]) -> str:
    job.fault, deadline = fault, time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        for event in watch.events:
            if event["state"] == "began" and event["kind"] in kinds and event["ranks"] == [CULPRIT]:
                return f"{event['time'] - job.began[fault]:.1f} s"
        time.sleep(0.2)
    return "never"


def measure(ranks: int, calls: int, seconds: int, with_port: bool) -> str:
    with tempfile.TemporaryDirectory(prefix="commtrace-") as folder:
        scraper = Scraper()
        watch = Watch(Path(folder), *(["--port", str(scraper.port)] * with_port))
        job = Job(Path(folder), ranks, calls)
        try:
            job.start()
            if with_port:
                scraper.start()
            time.sleep(WARM_UP_SECONDS)
            readings = [(time.monotonic(), *watch.usage())]
            for _ in range(max(seconds // STRETCH_SECONDS, 2)):
                time.sleep(STRETCH_SECONDS)
                readings.append((time.monotonic(), *watch.usage()))
            false_alarms = sum(event["state"] == "began" for event in watch.events)
            slow = seconds_until_named(job, watch, "slow", ("data_loading", "slow_rank"))
            stuck = seconds_until_named(job, watch, "stuck", ("never_arrived",))
        finally:
            job.fault = "over"
            job.join()
            complaints = watch.finish(PATIENCE_SECONDS)
    if with_port and scraper.calls() != job.calls:
        complaints.append(f"the metrics count {scraper.calls():,} calls of {job.calls:,}")
    shares = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(readings)]
    memory, half = [megabytes for *_, megabytes in readings], len(readings) // 2
    cells = [
        f"{ranks} x {calls:,}" + ", `--port`" * with_port,
        f"{statistics.mean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})",
        f"{max(memory[:half]):.0f} MB, {max(memory[half:]):.0f} MB",
        slow,
        stuck,
        "; ".join([f"{false_alarms} false alarms", *complaints, machine_load()]),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=64, help=f"more than {CULPRIT}")
    parser.add_argument("--calls", type=int, nargs="+", default=[200, 2000], help="for each rank and second")
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--only", choices=["plain", "port"])
    arguments = parser.parse_args()
    print(
        "| Ranks x calls a second | Of a core | Peak memory in each half | Slow named | Stuck named | Notes |"
    )
    print("|---|--:|--:|--:|--:|---|")
    for calls in arguments.calls:
        for mode in [arguments.only] if arguments.only else ["plain", "port"]:
            print(measure(arguments.ranks, calls, arguments.seconds, mode == "port"), flush=True)


if __name__ == "__main__":
    main()
