"""What the metrics say, given rows and snapshots whose truth is known."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest
from prometheus_client import generate_latest

from commtrace.tables import schema
from commtrace.watch.metrics import Metrics, counts, labels
from commtrace.watch.metrics.ranks import STATES
from commtrace.watch.snapshot import RankSnapshot, Snapshot, StepTime, Trouble
from tests.prometheus.support import needs_prometheus, promtool, samples, total
from tests.support.manual import PAGES
from tests.support.simulated_jobs import Job

SECOND = 10**9
RUNNING = Snapshot("running", run=1)


def call(id, rank=0, time=1000, **columns):
    times = {"issue_ns": 1, "start_ns": 1, "done_ns": 1 + time, "status": "done"}
    return {"rank": rank, "id": id, "op": "all_reduce", "in_bytes": 8, "step": 0, **times, **columns}


def tables_of(rows, **others):
    return schema.Tables(None, schema.from_rows(schema.COLLECTIVES, rows), **others)


def metrics_of(snapshot=RUNNING, rows=()):
    metrics = Metrics()
    metrics.update(snapshot, tables_of(rows))
    return metrics


def rank(number=0, state="running", idle=0, in_call=False, allowance=5, **others):
    return RankSnapshot(number, "host", state, idle * SECOND, in_call, allowance * SECOND, **others)


@pytest.mark.parametrize("seed", range(3))
def test_each_call_counts_once_however_often_and_late_its_row_comes(seed):
    chance = random.Random(seed)
    tables = Job(replicas=2, tensor=2, stages=2, style="fsdp", steps=4, seed=seed).tables()
    rows = tables.collectives.to_dicts()
    first, last = min(row["issue_ns"] for row in rows), max(row["done_ns"] for row in rows)
    metrics, before, seen = Metrics(), {}, first
    for now in [*sorted(chance.randrange(first, last) for _ in range(25)), last, last]:
        since = seen - chance.randrange(last - first) // 4
        window = [
            row if row["done_ns"] <= now else row | {"status": "pending", "done_ns": None}
            for row in rows
            if row["issue_ns"] <= now and row["done_ns"] >= since
        ]
        metrics.update(RUNNING, tables_of(window))
        after = {(each.name, *each.labels.values()): each.value for each in samples(metrics)}
        assert all(after[key] >= value for key, value in before.items())
        before, seen = after, now

    calls, size, time = Counter(), Counter(), Counter()
    for row in rows:
        key = str(row["rank"]), row["op"], row["mesh_dim"] or "", row["cause"]
        calls[key] += 1
        size[key] += max(row["in_bytes"], row["out_bytes"])
        time[key] += (row["done_ns"] - row["start_ns"]) / SECOND
    keys = "rank", "op", "mesh_dim", "cause"
    assert total(metrics, "commtrace_calls_total", *keys) == calls
    assert total(metrics, "commtrace_call_bytes_total", *keys) == size
    assert total(metrics, "commtrace_call_seconds_total", *keys) == pytest.approx(dict(time))


def test_calls_dropped_before_the_watch_began_count_and_later_ones_not_twice():
    def dropped(calls):
        row = {"rank": 0, "op": "all_reduce", "calls": calls, "bytes": 8 * calls, "time_ns": 1000 * calls}
        rows = [row | {"is_redistribution": flag} for flag in (False, True)]
        return schema.from_rows(schema.DROPPED_TOTALS, rows)

    metrics = Metrics()
    metrics.update(RUNNING, tables_of([call(100), call(101)], dropped_totals=dropped(100)))
    metrics.update(RUNNING, tables_of([call(102)], dropped_totals=dropped(102)))
    assert total(metrics, "commtrace_calls_total") == {(): 103}
    assert total(metrics, "commtrace_call_seconds_total") == {(): pytest.approx(103e-6)}


def test_a_restart_counts_from_zero():
    metrics = metrics_of(rows=[call(0), call(1), call(0, rank=1)])
    metrics.update(replace(RUNNING, run=2), tables_of([call(0)]))
    assert total(metrics, "commtrace_calls_total", "rank") == {("0",): 1}
    assert total(metrics, "commtrace_site_seconds_total") == {(): 1e-6}


def test_a_job_that_makes_up_names_for_ever_stays_within_the_stated_bound(monkeypatch):
    monkeypatch.setattr(counts, "_MOST_REMEMBERED_SITES", 300)
    metrics, ever, ops = Metrics(), set(), ["all_reduce", "send", None]
    for turn in range(30):
        names = [f"{turn}x{number}" for number in range(60)]
        rows = [
            call(
                60 * turn + n,
                own,
                2**turn,
                op=ops[n % 3],
                mesh_dim=name,
                cause=name,
                module=name,
                source=name,
            )
            for own in range(2)
            for n, name in enumerate(names)
        ]
        ranks = tuple(rank(n, step=turn % 3, step_time=StepTime(2, 1, 1, 0)) for n in range(2))
        metrics.update(Snapshot("running", turn // 10, ranks=ranks), tables_of(rows))
        ever |= {(each.name, *each.labels.values()) for each in samples(metrics)}
        assert total(metrics, "commtrace_calls_total") == {(): 120 * (turn % 10 + 1)}
        assert len(metrics._counts.site_ns) <= 300
    by_name = Counter(name for name, *_ in ever)
    assert by_name["commtrace_site_seconds_total"] == labels.MOST_SITES
    assert by_name["commtrace_calls_total"] == 2 * (labels.MOST_KINDS + len(ops))

    # Twelve operations and an unknown one; a step, an idle time, and a ratio under three names for a stage.
    for_a_rank = 3 * (labels.MOST_KINDS + 13) + len(STATES) + 5
    assert f"series ≤ {for_a_rank} × ranks + {labels.MOST_SITES + 1}" in PAGES["prometheus"].read_text()  # noqa: RUF001
    assert len(ever) <= 2 * for_a_rank + labels.MOST_SITES + 1


def test_sites_of_equal_cost_leave_room_for_one_that_turns_costly():
    metrics, chance = Metrics(), random.Random(0)
    for turn in range(40):
        rows = [call(100 * turn + n, time=chance.randint(900, 1100), source=f"a.py:{n}") for n in range(100)]
        metrics.update(RUNNING, tables_of(rows))
    layers = [call(4000 + n, time=10**5, module=f"layers.{n}.mlp", source="b.py:1") for n in range(3)]
    metrics.update(RUNNING, tables_of(layers))
    sites = total(metrics, "commtrace_site_seconds_total", "module", "source")
    assert len(sites) == labels.COSTLIEST + 1
    assert sites["layers.*.mlp", "b.py:1"] == 3e-4


ODD_TEXTS = ['a"} 1\ncommtrace_problem{kind="x', "back\\slash\\n\\", "é 日本 \x1b[31m\t\r", "{{ $value }}"]


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_users_text_stays_text(text):
    rows = [call(0, mesh_dim=text, cause=text, source=text)]
    metrics = metrics_of(rows=rows)
    assert total(metrics, "commtrace_calls_total", "mesh_dim", "cause") == {(text, text): 1}
    assert total(metrics, "commtrace_site_seconds_total", "source") == {(text,): 1e-6}
    assert total(metrics, "commtrace_problem") == {}


def test_bytes_that_are_not_utf8_are_escaped():
    assert labels.value(b"caf\xe9.py".decode(errors="surrogateescape")) == "caf\\xe9.py"


def test_names_that_come_out_alike_share_a_series():
    long = [f"/{'a' * 5000}{middle}{'z' * 5000}.py:7" for middle in "xy"]
    rows = [call(n, mesh_dim=name, source=name) for n, name in enumerate([*long, "", None])]
    found = [each for each in samples(metrics_of(rows=rows)) if each.name == "commtrace_site_seconds_total"]
    assert [each.value for each in found] == [2e-6, 2e-6]
    assert re.fullmatch(r"/a{97}\.\.\.z{93}\.py:7", found[1].labels["source"])


@pytest.mark.parametrize(
    ("snapshot", "state"),
    [
        (rank(idle=4), "running"),
        (rank(idle=4, in_call=True), "running"),
        (rank(idle=6, in_call=True), "waiting"),
        (rank(idle=6), "stalled"),
        (rank(idle=100, allowance=600), "running"),
        (rank(state="dead", idle=100, in_call=True), "dead"),
    ],
)
def test_a_rank_is_in_one_state(snapshot, state):
    metrics = metrics_of(replace(RUNNING, ranks=(snapshot,)))
    assert total(metrics, "commtrace_rank_state", "state") == {(name,): name == state for name in STATES}


def test_a_stage_comes_from_the_ranks_own_messages():
    rows = [
        *(call(n, 0, op="send", stage=stage, step=n) for n, stage in enumerate([None, 5, 1])),
        call(0, 1, op="recv", step=9),
        call(0, 2, op="send", step=0),
        call(0, 3, step=9),
    ]
    ranks = tuple(rank(n, step=10, step_time=StepTime(100, 25 * n, 0, 100 - 25 * n)) for n in range(4))
    ratios = total(
        metrics_of(replace(RUNNING, ranks=ranks), rows), "commtrace_rank_work_ratio", "rank", "stage"
    )
    assert ratios == {("0", "1"): 0, ("1", "unknown"): 0.25, ("2", ""): 0.5, ("3", ""): 0.75}


def test_problems_last_as_long_as_they_do_and_name_few_ranks_of_other_hosts():
    troubles = (
        Trouble("problem", "never_joined", (5,), ""),
        Trouble("problem", "stuck", tuple(range(1024)), ""),
        Trouble("problem", "missing", tuple(range(1, 1024)), ""),
        Trouble("slowdown", "slow_rank", (0,), "at one line"),
        Trouble("slowdown", "slow_rank", (0,), "at another"),
        Trouble("suspicion", "never_waited", (0,), ""),
    )
    metrics = metrics_of(replace(RUNNING, ranks=(rank(),), troubles=troubles))
    named = {("never_joined", "5"): 1, ("stuck", "0"): 1, ("missing", ""): 1, ("slow_rank", "0"): 1}
    assert total(metrics, "commtrace_problem", "kind", "rank") == named
    metrics.update(RUNNING, None)
    assert total(metrics, "commtrace_problem") == {}


def every_metric():
    step = StepTime(SECOND // 4, 1, 1, 1)
    troubles = (Trouble("problem", "dead", (0,), ""),)
    snapshot = replace(RUNNING, ranks=(rank(step=1, step_time=step),), step_time=step, troubles=troubles)
    return metrics_of(snapshot, [call(n, mesh_dim=text, source=text) for n, text in enumerate(ODD_TEXTS)])


def test_the_manual_lists_every_name_and_label():
    rows = re.findall(r"^\| `(commtrace_\w+)` \| ([^|]*)\|", PAGES["prometheus"].read_text(), re.MULTILINE)
    listed = {name: set(re.findall(r"`(\w+)`", names)) for name, names in rows}
    assert {each.name: set(each.labels) for each in samples(every_metric())} == listed
    assert total(every_metric(), "commtrace_step_seconds") == {(): 0.25}


@needs_prometheus
def test_the_names_follow_prometheus_conventions():
    promtool("check", "metrics", text=generate_latest(every_metric()).decode())
