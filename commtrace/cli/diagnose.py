"""`commtrace diagnose`: why a job hangs or died, and which rank is at fault."""

import argparse
import json

from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.analysis.problems.liveness import watch
from commtrace.cli import _runs
from commtrace.report import terminal
from commtrace.report.sections import problems
from commtrace.report.wait_picture import text as wait_picture
from commtrace.tables.schema import Tables
from commtrace.tables.text import counted


def configure(parser: argparse.ArgumentParser) -> None:
    _runs.add_run_options(parser)
    parser.add_argument("--json", action="store_true", help="print the problems as JSON")


def examine(arguments: argparse.Namespace) -> tuple[Tables, Diagnosis]:
    """The run, and what is wrong with it."""
    tables = _runs.read_joined(arguments)
    with _runs.progress("Watching the heartbeats"):
        liveness = watch(tables)
    running = liveness.running
    if liveness.outdated:
        watched = set(tables.ranks["rank"])
        del tables  # a large run fits in memory once, but not twice
        tables = _runs.read_joined(arguments)
        running = running | (set(tables.ranks["rank"]) - watched)
    with _runs.progress("Comparing the ranks"):
        return tables, Diagnosis.of(tables, running, liveness.frozen)


def execute(arguments: argparse.Namespace) -> int:
    tables, diagnosis = examine(arguments)
    found = problems.keys_of(diagnosis)
    if arguments.json:
        print(json.dumps({**found, "notes": [*tables.notes, *diagnosis.working]}, indent=2))
        return int(bool(diagnosis.problems))
    console = terminal.console()
    is_running = any(status.state == "running" for status in diagnosis.ranks.values())
    size = f"{counted(tables.ranks.height, 'rank')} and {counted(tables.collectives.height, 'call')}"
    verdict = " and ".join(counted(len(rows), key.removesuffix("s")) for key, rows in found.items() if rows)
    ending = " The job is still running." * is_running
    console.print(terminal.plain(f"{verdict or 'No problems'} in {size}.{ending}", "bold"))
    for note in (*tables.notes, *diagnosis.working):
        console.print(terminal.plain(f"Note: {note}", "yellow"))
    for piece in (*problems.render(found), *wait_picture.render(tables, diagnosis)):
        console.print(piece, soft_wrap=True)
    if not verdict:
        console.print(terminal.heading("Next, see where the time went:"))
        console.print(terminal.command_line(_runs.same_run("report", arguments, ["run"])), soft_wrap=True)
    return int(bool(diagnosis.problems))
