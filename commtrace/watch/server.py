"""Serves a watch's metrics over HTTP, and stays until Prometheus has seen how the job ended."""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from socketserver import TCPServer, ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app

from commtrace.errors import CommtraceError
from commtrace.watch.metrics import Metrics

LOOPBACK = "127.0.0.1"
# Prometheus's sample configuration scrapes every 15 s, and one that sets no interval every minute.
_USUAL_INTERVAL, _LONGEST_INTERVAL = 15.0, 60.0
_SLACK = 2.0
_MOST_SCRAPERS = 16


class ServedMetrics(Metrics):
    url = ""


@contextmanager
def serve(port: int, address: str | None = None) -> Iterator[ServedMetrics]:
    """Port 0 takes a free one. Leaving without an exception waits for a last scrape."""
    metrics, scrapers = ServedMetrics(), Scrapers()
    registry = CollectorRegistry()
    registry.register(metrics)
    answer = make_wsgi_app(registry)

    def application(request: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if request["PATH_INFO"] != "/metrics":
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            yield b"The metrics are at /metrics.\n"
            return
        began = time.monotonic()
        yield from answer(request, start_response)
        scrapers.note((request["REMOTE_ADDR"], request.get("HTTP_USER_AGENT")), began)

    with _listen(LOOPBACK if address is None else address, port) as server:
        server.set_app(application)
        metrics.url = f"http://{_endpoint(*server.server_address[:2])}/metrics"
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
        try:
            yield metrics
            scrapers.wait_for_all()
        finally:
            server.shutdown()


class Scrapers:
    """Who scrapes, and when each is due again."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._visits: dict[object, tuple[float, float]] = {}  # the last one, and when to stop expecting more

    def note(self, scraper: object, began: float) -> None:
        with self._changed:
            last = self._visits.pop(scraper, None)
            interval = min(began - last[0], _LONGEST_INTERVAL) if last else _USUAL_INTERVAL
            self._visits[scraper] = began, began + interval + _SLACK
            if len(self._visits) > _MOST_SCRAPERS:
                del self._visits[next(iter(self._visits))]
            self._changed.notify_all()

    def wait_for_all(self) -> None:
        """Until each has come again or is overdue. If none ever came, the first may yet be on its way."""
        ended = time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self._visits, _USUAL_INTERVAL + _SLACK)
            while True:
                dues = [due for last, due in self._visits.values() if last < ended]
                if (left := max(dues, default=0) - time.monotonic()) <= 0:
                    return
                self._changed.wait(left)


class _Handler(WSGIRequestHandler):
    timeout = 30  # a client that sends nothing does not keep its thread

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, family: socket.AddressFamily, endpoint: Any) -> None:
        self.address_family = family
        super().__init__(endpoint, _Handler)

    def server_bind(self) -> None:
        """Without HTTPServer's look-up of the host's name, which can take long on a cluster."""
        TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up or times out is no error of the watch, and must not spoil its screen."""


def _listen(address: str, port: int) -> _Server:
    if not 0 <= port < 1 << 16:
        raise CommtraceError(f"--port must be from 0 to 65535, not {port}")
    try:
        family, *_, endpoint = socket.getaddrinfo(address.strip("[]"), port, type=socket.SOCK_STREAM)[0]
    except (OSError, ValueError):
        raise CommtraceError(
            f"--address {address!r} is not an IP address or a known host name; 0.0.0.0 serves every network"
        ) from None
    try:
        return _Server(family, endpoint)
    except OSError as error:
        raise CommtraceError(
            f"cannot serve metrics on {_endpoint(endpoint[0], port)}: {error.strerror}; "
            "choose another --port or --address"
        ) from None


def _endpoint(host: object, port: object) -> str:
    return f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"
