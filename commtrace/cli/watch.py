"""`commtrace watch`: follow a live job, and tell of its problems and slowdowns as they begin and end."""

import argparse
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import commtrace.cli._one_thread  # noqa: F401
from commtrace.cli._failures import describe, wants_traceback
from commtrace.cli._network import add_network_options, network_of
from commtrace.errors import CommtraceError
from commtrace.tables.journal.layout import SUFFIX
from commtrace.watch.hook import Hook
from commtrace.watch.outputs import output_for
from commtrace.watch.watcher import Watcher

_MOST_FAULTS_TOLD = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="the job's folder of journals, which need not exist yet")
    parser.add_argument("--json", action="store_true", help="print each event as a line of JSON")
    parser.add_argument(
        "--on-problem",
        metavar="COMMAND",
        help="a shell command to run for each new problem or slowdown, with the event as JSON on its input",
    )
    parser.add_argument("--port", type=int, metavar="N", help="serve /metrics for Prometheus on this port")
    parser.add_argument("--address", help="where --port listens (default: loopback)")
    add_network_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    _check(arguments)
    network = network_of(arguments)
    with ExitStack() as stack:
        metrics = None
        if arguments.port is not None:
            from commtrace.watch.server import serve

            metrics = stack.enter_context(serve(arguments.port, arguments.address))
        output = stack.enter_context(output_for(arguments.path, arguments.json))
        if metrics:
            output.tell(f"Serving {metrics.url}")
        hook = None if arguments.on_problem is None else Hook(arguments.on_problem, output.tell)
        faults = _Faults(output.tell)
        watcher = Watcher(Path(arguments.path), output.tell, faults.tell, network)
        while watcher.snapshot.state != "ended":
            began = time.monotonic()
            for event in watcher.advance(began):
                if hook and event.state == "began":
                    hook.start(event)
                output.announce(event)
            with watcher.surviving():
                if metrics:
                    metrics.update(watcher.snapshot, watcher.cursor.news())
            output.show(watcher.snapshot)
            if hook:
                hook.collect()
            is_resting = watcher.snapshot.state != "ended" and not watcher.cursor.behind
            output.pause((began + watcher.budget.round_seconds - time.monotonic()) * is_resting)
        if hook:
            hook.finish()
    return 0


def _check(arguments: argparse.Namespace) -> None:
    path = Path(arguments.path)
    if path.is_file() and path.suffix.lower() != SUFFIX:
        raise CommtraceError(f"{path} is not a folder of journals; `commtrace report` reads other traces")
    if arguments.address is not None and arguments.port is None:
        raise CommtraceError("--address says where metrics are served, so it needs --port")
    if arguments.on_problem is not None and not arguments.on_problem.strip():
        raise CommtraceError("--on-problem needs a command")


class _Faults:
    """A fault that comes back in every round is told once."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._told: set[str] = set()

    def tell(self, error: BaseException) -> None:
        if (cause := describe(error)) not in self._told and len(self._told) < _MOST_FAULTS_TOLD:
            self._told.add(cause)
            self._tell(f"commtrace: part of the analysis failed, and the watch goes on: {cause}")
            if wants_traceback():
                traceback.print_exception(error)
