"""The shipped rules and dashboard, in a real Prometheus that scrapes a watch on each of two "hosts"."""

import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

import commtrace
from tests.prometheus.support import MONITORING, needs_prometheus, promtool, running_prometheus, until
from tests.support.manual import PAGES, blocks
from tests.support.ranks import TIMEOUT, environment, free_port, started

pytestmark = needs_prometheus

JOB = """
import os, pathlib, time, torch, torch.distributed as dist, commtrace
folder, rank = pathlib.Path(__file__).parent, int(os.environ["RANK"])
dist.init_process_group("gloo")
def next_batch():
    time.sleep(0.1)
    if rank == 1 and (folder / "slow").exists():
        time.sleep(0.3)
    if rank == 1 and (folder / "stuck").exists():
        time.sleep(1000)
    return torch.ones(4, 8)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0)
with commtrace.trace(folder / f"host{rank}"):
    while True:
        model(next_batch()).sum().backward()
        optimizer.step()
"""


def test_the_rules_pass_their_unit_tests():
    promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yml")
    promtool("test", "rules", MONITORING / "alerts_test.yml")


def test_each_alert_is_tested_and_in_the_manual():
    rules, tests = ((MONITORING / name).read_text() for name in ("alerts.yml", "alerts_test.yml"))
    alerts = set(re.findall(r"alert: (\w+)", rules))
    assert set(re.findall(r"Commtrace\w+", tests)) == alerts
    assert set(re.findall(r"^\| `(Commtrace\w+)`", PAGES["prometheus"].read_text(), re.MULTILINE)) == alerts


def test_the_manuals_configuration_is_valid(tmp_path):
    (tmp_path / "prometheus.yml").write_text(*blocks("prometheus", "yaml"))
    (tmp_path / "alerts.yml").write_text((MONITORING / "alerts.yml").read_text())
    promtool("check", "config", tmp_path / "prometheus.yml")


@contextmanager
def watching(folder, port):
    words = [sys.executable, "-m", "commtrace", "watch", folder, "--port", str(port)]
    with subprocess.Popen(words, env=environment()) as process:
        try:
            yield process
        finally:
            process.kill()


def empty_panels(prometheus):
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    (metric,) = re.findall(r"label_values\((\w+), job\)", json.dumps(dashboard["templating"]))
    (job,) = prometheus.api("label/job/values", **{"match[]": metric})
    return [
        panel["title"]
        for panel in dashboard["panels"]
        for target in panel["targets"]
        if not prometheus.query(target["expr"].replace("$job", job).replace("$__rate_interval", "1m"))
    ]


def test_prometheus_finds_the_slow_then_stuck_then_dead_rank_of_another_host(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    ports = free_port(), free_port()
    with (
        running_prometheus(tmp_path, ports) as prometheus,
        watching(tmp_path / "host0", ports[0]) as first,
        watching(tmp_path / "host1", ports[1]) as second,
        started(2, tmp_path / "job.py") as ranks,
    ):
        judged = "count_over_time(job_rank_stage:commtrace_rank_work_ratio:excess[1h]) >= 8"
        until(lambda: len(prometheus.query(judged)) == 2, "both ranks to be compared")
        until(lambda: not prometheus.query("ALERTS"), "a moment with no alert, not even a pending one")
        assert prometheus.alerts('last_over_time(ALERTS{alertstate="firing"}[1h])') == set()
        assert empty_panels(prometheus) == []

        (tmp_path / "slow").touch()
        until(lambda: ("CommtraceRankSlow", "1") in prometheus.alerts(), "the slow rank")
        assert len(prometheus.query("commtrace_step_seconds > 0.35")) == 2

        (tmp_path / "stuck").touch()
        until(lambda: ("CommtraceRankStuck", "1") in prometheus.alerts(), "the stuck rank")

        ranks[1].kill()
        first.wait(TIMEOUT), second.wait(TIMEOUT)
        until(lambda: not prometheus.query("commtrace_rank_state"), "the watches' series to vanish")
        until(lambda: ("CommtraceRankDead", "1") in prometheus.alerts(), "the dead rank")
        ever = prometheus.alerts('last_over_time(ALERTS{alertstate="firing"}[1h])')
        assert {rank for _, rank in ever} == {"1"}
        assert prometheus.alerts('ALERTS{alertname="CommtraceRankUnseen"}') == set()

        for rank in range(2):
            report = commtrace.load(tmp_path / f"host{rank}").report()
            for name, key, unit in (
                ("calls", "calls", 1),
                ("call_bytes", "bytes", 1),
                ("call_seconds", "time_ns", 1e-9),
            ):
                last = prometheus.query(f'last_over_time(commtrace_{name}_total{{rank="{rank}"}}[1h])')
                counted = Counter()
                for row in last:
                    counted[row["metric"]["op"]] += float(row["value"][1])
                assert counted == pytest.approx({row["op"]: row[key] * unit for row in report["by_op"]})
