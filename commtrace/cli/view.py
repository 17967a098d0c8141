"""`commtrace view`: open a run in Perfetto."""

import argparse
import os
import socket
import sys
import tempfile
import threading
import webbrowser
from contextlib import suppress
from typing import BinaryIO

from commtrace.cli import _runs
from commtrace.cli.export import write
from commtrace.errors import CommtraceError
from commtrace.export.timeline import serve


def configure(parser: argparse.ArgumentParser) -> None:
    _runs.add_run_options(parser)
    _runs.add_selection_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    is_remote = _browser_is_elsewhere()
    with _exported(arguments) as trace, _listen(trace, is_remote) as server, suppress(KeyboardInterrupt):
        if is_remote:
            forward = f"{serve.UI_PORT}:{serve.LOOPBACK}:{server.port}"
            print(f"If your browser is on another machine, forward port {server.port} from there:")
            print(f"  ssh -N -L {forward} {socket.gethostname()}")
        print(f"Open this link. The trace stays in your browser.\n  {server.link}")
        print("Serving until Ctrl-C.", flush=True)
        if not is_remote:
            # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[server.link], daemon=True).start()
        server.serve_forever()
    return 0


def _browser_is_elsewhere() -> bool:
    if any(map(os.environ.get, ("SSH_CONNECTION", "SSH_CLIENT", "SSH_TTY"))):
        return True
    return sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _exported(arguments: argparse.Namespace) -> BinaryIO:
    """The trace, open but already deleted, so that nothing is left however the server ends."""
    with tempfile.TemporaryDirectory(prefix="commtrace-") as folder:
        path = os.path.join(folder, "view.pftrace")
        write(arguments, path)
        return open(path, "rb")


def _listen(trace: BinaryIO, is_remote: bool) -> serve.TraceServer:
    try:
        return serve.TraceServer(trace, serve.UI_PORT)
    except OSError as error:
        if is_remote:
            # Only the browser's end of the tunnel needs that port.
            with suppress(OSError):
                return serve.TraceServer(trace, 0)
        raise CommtraceError(
            f"cannot serve on {serve.LOOPBACK}:{serve.UI_PORT}, the only port that Perfetto's UI reads: "
            f"{error.strerror}; stop what holds it, or open the file from `commtrace export` there"
        ) from None
