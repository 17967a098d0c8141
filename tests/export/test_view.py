"""`commtrace view`, on a port of the test's own and with no real browser."""

import http.client
import socket
import tempfile
import threading
import webbrowser
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import pytest

from commtrace.export.timeline import serve
from tests.support.perfetto import imported
from tests.support.ranks import free_port


@pytest.fixture
def opened(monkeypatch, tmp_path):
    """The links given to the browser of a pretended desktop."""
    links = Queue()
    monkeypatch.setattr(webbrowser, "open", links.put)
    monkeypatch.setattr(serve, "UI_PORT", free_port())
    monkeypatch.setenv("DISPLAY", ":0")
    for name in ("SSH_CONNECTION", "SSH_CLIENT", "SSH_TTY"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return links


@pytest.fixture
def view(cli, job, opened, monkeypatch):
    """Runs the command, calls `visit(server)` while it serves, and then presses Ctrl-C."""
    serve_forever = serve.TraceServer.serve_forever

    def run(visit, *options):
        def serve_one_visit(server):
            threading.Thread(target=serve_forever, args=[server, 0.01], daemon=True).start()
            try:
                visit(server)
            finally:
                server.shutdown()
            raise KeyboardInterrupt

        monkeypatch.setattr(serve.TraceServer, "serve_forever", serve_one_visit)
        return cli("view", job, *options)

    return run


def fetch(server, path, method="GET"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request(method, path, headers={"Origin": "https://ui.perfetto.dev"})
    with connection.getresponse() as response:
        return response.status, response.headers, response.read()


def test_the_browser_is_sent_to_the_selected_trace(view, opened, tmp_path):
    def visit(server):
        prefix = f"https://ui.perfetto.dev/#!/?url=http://127.0.0.1:{server.port}"
        route = opened.get(timeout=30).removeprefix(prefix)
        assert fetch(server, route, "OPTIONS")[1]["Access-Control-Allow-Private-Network"] == "true"
        with ThreadPoolExecutor(3) as tabs:
            (status, headers, body), *reloads = tabs.map(fetch, [server] * 3, [route] * 3)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://ui.perfetto.dev")
        assert [reload[2] for reload in reloads] == [body, body]
        (tmp_path / "fetched.pftrace").write_bytes(body)

    assert view(visit, "--ranks", "1")[0] == 0
    slices = imported(tmp_path / "fetched.pftrace")[0]
    assert [piece["rank"] for piece in slices if piece["name"] == "all_gather"] == [1, 1, 1]


def test_only_that_file_is_served_only_on_loopback_and_none_is_left(view, job, tmp_path):
    def visit(server):
        assert server.socket.getsockname()[0] == "127.0.0.1"
        for path in ("/", "/commtrace.pftrace", f"{server.route}/..", str(next(job.iterdir()))):
            assert fetch(server, path)[::2] == (404, b"")
        assert fetch(server, "/status", "POST")[0] == 404
        assert not list((tmp_path / "temporary").iterdir())

    assert view(visit)[::2] == (0, "")


def test_over_ssh_it_names_the_port_to_forward_even_if_the_usual_one_is_taken(view, opened, monkeypatch):
    monkeypatch.setenv("SSH_CONNECTION", "set")
    servers = []
    with socket.create_server(("127.0.0.1", serve.UI_PORT)):
        output = view(servers.append)[1]
    assert f"ssh -N -L {serve.UI_PORT}:127.0.0.1:{servers[0].port} " in output
    assert f"url=http://127.0.0.1:{serve.UI_PORT}/" in output
    assert opened.empty()


def test_on_a_desktop_a_taken_port_is_an_error(view):
    with socket.create_server(("127.0.0.1", serve.UI_PORT)):
        status, _, errors = view(pytest.fail)
    assert status == 2
    assert f"127.0.0.1:{serve.UI_PORT}" in errors and "in use" in errors
