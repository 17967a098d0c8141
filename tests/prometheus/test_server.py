"""Where the metrics are served, and for how long."""

import socket
import threading
import urllib.error

import pytest

from commtrace.errors import CommtraceError
from commtrace.watch import server
from commtrace.watch.server import serve
from commtrace.watch.snapshot import RankSnapshot, Snapshot
from tests.prometheus.support import fetch, total
from tests.support.ranks import TIMEOUT


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(server, "_USUAL_INTERVAL", 0)
    monkeypatch.setattr(server, "_SLACK", 0)


def test_it_serves_one_path_on_loopback_and_frees_its_port(impatient):
    with serve(0) as metrics:
        assert metrics.url.startswith("http://127.0.0.1:")
        assert "# TYPE commtrace_step_seconds gauge" in fetch(metrics.url)
        with pytest.raises(urllib.error.HTTPError, match="404"):
            fetch(metrics.url.removesuffix("metrics"))
    with serve(int(metrics.url.split(":")[-1].removesuffix("/metrics"))) as again:
        assert again.url == metrics.url


def test_it_serves_the_address_given(impatient):
    with serve(0, "127.0.0.2") as metrics:
        assert metrics.url.startswith("http://127.0.0.2:")
        assert "commtrace_problem" in fetch(metrics.url)


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        cause = f"cannot serve metrics on 127.0.0.1:{port}: Address already in use"
        with pytest.raises(CommtraceError, match=cause), serve(port):
            pass


@pytest.mark.parametrize(
    ("port", "address", "cause"),
    [
        (65536, None, "--port must be from 0 to 65535"),
        (-1, None, "--port must be from 0 to 65535"),
        (0, "", "--address '' is not an IP address"),
        (0, "127..1", "--address '127..1' is not an IP address"),
    ],
)
def test_a_bad_port_or_address_is_named(port, address, cause):
    with pytest.raises(CommtraceError, match=cause), serve(port, address):
        pass


def test_every_scraper_sees_the_last_state(monkeypatch):
    monkeypatch.setattr(server, "_USUAL_INTERVAL", TIMEOUT)
    waits, wait_for_all = threading.Event(), server.Scrapers.wait_for_all
    monkeypatch.setattr(server.Scrapers, "wait_for_all", lambda self: (waits.set(), wait_for_all(self)))
    urls = []

    def watch():
        with serve(0) as metrics:
            urls.extend([metrics.url] * 2)
            fetch(metrics.url, "first"), fetch(metrics.url, "second")
            metrics.update(Snapshot("ended", ranks=(RankSnapshot(0, None, "dead", 0, False),)), None)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    assert waits.wait(TIMEOUT)
    for url, agent in zip(urls, ("first", "second"), strict=True):
        thread.join(1)
        assert thread.is_alive()
        assert total(fetch(url, agent), "commtrace_rank_state", "state")["dead",] == 1
    thread.join(TIMEOUT / 2)
    assert not thread.is_alive()


def test_an_interrupt_waits_for_nobody(monkeypatch):
    monkeypatch.setattr(server.Scrapers, "wait_for_all", lambda self: pytest.fail("it waited"))
    with pytest.raises(KeyboardInterrupt), serve(0):
        raise KeyboardInterrupt
