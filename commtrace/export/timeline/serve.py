"""Hands one trace to Perfetto's UI, which runs in the browser and fetches it over loopback."""

import os
import secrets
import socket
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, BinaryIO

UI = "https://ui.perfetto.dev"
LOOPBACK = "127.0.0.1"
# The only port from which the UI's content security policy lets it fetch.
UI_PORT = 9001


class TraceServer(ThreadingTCPServer):
    """Serves `trace` under a path that other users of the machine cannot guess, and nothing else."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, trace: BinaryIO, port: int) -> None:
        super().__init__((LOOPBACK, port), _Handler)
        self.trace = trace
        self.route = f"/{secrets.token_hex(12)}/commtrace.pftrace"

    @property
    def port(self) -> int:
        return self.server_address[1]

    @property
    def link(self) -> str:
        """It names `UI_PORT`, so a server on any other port needs that one forwarded to it."""
        return f"{UI}/#!/?url=http://{LOOPBACK}:{UI_PORT}{self.route}"


class _Handler(BaseHTTPRequestHandler):
    server: TraceServer
    connection: socket.socket

    def handle(self) -> None:
        # A closed tab is no error.
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        trace = self.server.trace
        if self.path != self.server.route:
            self._answer(HTTPStatus.NOT_FOUND)
            return
        size = os.fstat(trace.fileno()).st_size
        self._answer(HTTPStatus.OK, size)
        self.connection.sendfile(trace, 0, size)

    def do_OPTIONS(self) -> None:
        """Browsers ask first when a public page fetches from a private address."""
        self._answer(HTTPStatus.NO_CONTENT if self.path == self.server.route else HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        """The UI probes this port for a native trace processor."""
        self._answer(HTTPStatus.NOT_FOUND)

    def _answer(self, status: HTTPStatus, size: int = 0) -> None:
        self.send_response(status)
        self.send_header("Access-Control-Allow-Origin", UI)
        self.send_header("Access-Control-Allow-Private-Network", "true")
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Type", "application/octet-stream")
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def log_message(self, format: str, *arguments: Any) -> None:
        pass
