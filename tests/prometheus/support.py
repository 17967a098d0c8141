"""Reading metrics as a scraper does, and a real Prometheus on loopback."""

import json
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.ranks import ROOT, TIMEOUT, free_port

MONITORING = ROOT / "monitoring"
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus and promtool"
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, agent="test"):
    with _DIRECT.open(urllib.request.Request(url, headers={"User-Agent": agent}), timeout=TIMEOUT) as answer:
        return answer.read().decode()


def samples(source):
    """Of a `Metrics` or of a scrape's text."""
    text = source if isinstance(source, str) else generate_latest(source).decode()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(source, name, *keys):
    """The sums of that metric by the values of `keys`."""
    sums = {}
    for sample in samples(source):
        if sample.name == name:
            key = tuple(sample.labels[key] for key in keys)
            sums[key] = sums.get(key, 0) + sample.value
    return sums


def until(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


def promtool(*words, text=None):
    done = subprocess.run(["promtool", *words], input=text, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def is_ready(self):
        with suppress(OSError):
            return bool(fetch(f"{self._url}/-/ready"))

    def api(self, path, **parameters):
        return json.loads(fetch(f"{self._url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def alerts(self, expression='ALERTS{alertstate="firing"}'):
        """The name and rank of each."""
        return {(row["metric"]["alertname"], row["metric"].get("rank")) for row in self.query(expression)}


@contextmanager
def running_prometheus(folder, ports):
    """It scrapes those ports, as the job `train`, and evaluates the shipped rules, both each second."""
    rules = (MONITORING / "alerts.yml").read_text()
    (folder / "alerts.yml").write_text(rules.replace("interval: 5s", "interval: 1s"))
    targets = [f"127.0.0.1:{port}" for port in ports]
    settings = {
        "global": {"scrape_interval": "1s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [{"job_name": "train", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    port = free_port()
    words = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with (
        (folder / "prometheus.log").open("w") as log,
        subprocess.Popen(words, cwd=folder, stderr=log) as process,
    ):
        try:
            server = Prometheus(port)
            until(lambda: process.poll() is not None or server.is_ready(), "Prometheus to start")
            assert process.poll() is None, (folder / "prometheus.log").read_text()
            yield server
        finally:
            process.kill()
