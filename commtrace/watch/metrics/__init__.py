"""A watch's metrics. Every name and label here is public, and docs/prometheus.md lists them."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from commtrace.analysis.problems.activity import SECOND
from commtrace.tables.schema import Tables
from commtrace.watch.metrics.counts import Counts
from commtrace.watch.metrics.labels import Kinds, Sites
from commtrace.watch.metrics.ranks import STATES, Stages, state_of, work_ratio
from commtrace.watch.snapshot import Snapshot

# In a hang, each host's watch would otherwise name every rank of all the other hosts.
MOST_ABSENT_RANKS = 8


class Metrics:
    """One thread updates it. Scrapes read only what the last update published, so they need no lock."""

    def __init__(self) -> None:
        # These two outlive a restart, so that the bound on series holds for as long as the watch does.
        self._kinds, self._sites = Kinds(), Sites()
        self._begin(run=None)
        self.update(Snapshot(), None)

    def count(self, run: int, tables: Tables) -> None:
        """Adds the calls that it has not seen yet, and the times of those that were pending."""
        if run != self._run:
            self._begin(run)
        self._counts.add(tables)
        self._stages.add_calls(tables.collectives)

    def update(self, snapshot: Snapshot, fresh: Tables | None) -> None:
        if snapshot.run != self._run:
            self._begin(snapshot.run)
        if fresh is not None:
            self.count(snapshot.run, fresh)
        self._sites.admit(self._counts.site_ns)
        self._counts.forget_cheap_sites(but=self._sites.chosen)
        self._published = [
            *_job_gauges(snapshot),
            *_rank_gauges(snapshot, self._stages),
            *_counters(self._counts, self._sites),
        ]

    def collect(self) -> list[Metric]:
        return self._published

    def _begin(self, run: int | None) -> None:
        self._run, self._counts, self._stages = run, Counts(self._kinds), Stages()


def _job_gauges(snapshot: Snapshot) -> Iterator[Metric]:
    step = snapshot.step_time
    yield GaugeMetricFamily(
        "commtrace_step_seconds",
        "The length of a typical recent step, as a mean over the watched ranks.",
        step.total_ns / SECOND if step else None,
    )
    problem = GaugeMetricFamily(
        "commtrace_problem",
        "1 while a problem or a slowdown of this kind names this rank.",
        labels=["kind", "rank"],
    )
    watched, named = {rank.rank for rank in snapshot.ranks}, set()
    for trouble in snapshot.troubles:
        if trouble.category != "suspicion":
            ranks = set(trouble.ranks)
            if len(ranks - watched) > MOST_ABSENT_RANKS:
                ranks &= watched
            named |= {(trouble.kind, str(rank)) for rank in ranks} or {(trouble.kind, "")}
    for labels in sorted(named):
        problem.add_metric(labels, 1)
    yield problem


def _rank_gauges(snapshot: Snapshot, stages: Stages) -> Iterator[Metric]:
    state = GaugeMetricFamily(
        "commtrace_rank_state", "1 for the state that the rank is in, or else 0.", labels=["rank", "state"]
    )
    step = GaugeMetricFamily("commtrace_rank_step", "The step that the rank is in.", labels=["rank"])
    idle = GaugeMetricFamily(
        "commtrace_rank_idle_seconds",
        "The time from the rank's last progress to its last heartbeat.",
        labels=["rank"],
    )
    work = GaugeMetricFamily(
        "commtrace_rank_work_ratio",
        "The share of a typical recent step in which no call held the rank.",
        labels=["rank", "stage"],
    )
    for rank in snapshot.ranks:
        number, current = str(rank.rank), state_of(rank)
        for name in STATES:
            state.add_metric([number, name], int(name == current))
        idle.add_metric([number], rank.idle_ns / SECOND)
        if rank.step is not None:
            step.add_metric([number], rank.step)
        if (ratio := work_ratio(rank)) is not None:
            work.add_metric([number, stages.label(rank)], ratio)
    yield from (state, step, idle, work)


def _counters(counts: Counts, sites: Sites) -> Iterator[Metric]:
    names = ["rank", "op", "mesh_dim", "cause"]
    calls = CounterMetricFamily("commtrace_calls", "The calls that the rank has issued.", labels=names)
    size = CounterMetricFamily(
        "commtrace_call_bytes", "The larger of what each call supplies and gets, added up.", labels=names
    )
    time = CounterMetricFamily(
        "commtrace_call_seconds", "The time from each call's start to its end, added up.", labels=names
    )
    for labels, total in sorted(counts.by_kind.items()):
        calls.add_metric(labels, total.calls)
        size.add_metric(labels, total.bytes)
        time.add_metric(labels, total.time_ns / SECOND)
    site_time = CounterMetricFamily(
        "commtrace_site_seconds",
        "The time in the calls of one of the costliest call sites, added up over the watched ranks.",
        labels=["op", "module", "source"],
    )
    for site in sorted(sites.chosen):
        site_time.add_metric(site, counts.site_ns[site] / SECOND)
    yield from (calls, size, time, site_time)
