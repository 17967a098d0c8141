"""`commtrace diagnose`: why a job hangs or died, and which rank is at fault."""

import argparse
import json
import textwrap
from dataclasses import asdict

from rich.text import Text

from commtrace.analysis.problems.diagnosis import diagnose
from commtrace.analysis.problems.problem import Problem
from commtrace.cli import _runs
from commtrace.cli._watch import watch
from commtrace.report import terminal
from commtrace.tables.schema import Tables
from commtrace.tables.text import counted, name_ranks

_SHOWN_PROBLEMS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    _runs.add_run_options(parser)
    parser.add_argument("--json", action="store_true", help="print the problems as JSON")


def examine(arguments: argparse.Namespace) -> tuple[Tables, set[int], list[Problem]]:
    """The run, the ranks that are alive, and the problems."""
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
        return tables, running, diagnose(tables, running, liveness.frozen)


def execute(arguments: argparse.Namespace) -> int:
    tables, running, problems = examine(arguments)
    if arguments.json:
        print(json.dumps({"problems": list(map(asdict, problems)), "notes": tables.notes}, indent=2))
        return int(bool(problems))
    console = terminal.console()
    is_running = not running.isdisjoint(tables.ranks.filter(state="open")["rank"])
    size = f"{counted(tables.ranks.height, 'rank')} and {counted(tables.collectives.height, 'call')}"
    verdict = counted(len(problems), "problem") if problems else "No problems"
    console.print(terminal.plain(f"{verdict} in {size}." + " The job is still running." * is_running, "bold"))
    for note in tables.notes:
        console.print(terminal.plain(f"Note: {note}", "yellow"))
    for problem in problems[:_SHOWN_PROBLEMS]:
        console.print(
            terminal.heading(
                problem.kind.replace("_", " ").capitalize(), f"at fault: {name_ranks(problem.ranks)}"
            )
        )
        console.print(_wrapped(problem), soft_wrap=True)
    if len(problems) > _SHOWN_PROBLEMS:
        console.print(terminal.plain(f"\n... and {len(problems) - _SHOWN_PROBLEMS:,} more, in --json", "dim"))
    if not problems:
        console.print(terminal.heading("Next, see where the time went:"))
        console.print(terminal.command_line(_runs.same_run("report", arguments, ["run"])), soft_wrap=True)
    return int(bool(problems))


def _wrapped(problem: Problem) -> Text:
    """Lines break between words only, so that a `file:line` stays whole for an editor to open."""
    lines = []
    for number, line in enumerate(problem.message.split("\n")):
        first, rest = ("  - ", "    ") if number else ("  ", "  ")
        lines += textwrap.wrap(
            terminal.printable(line),
            terminal.WIDTH,
            initial_indent=first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return Text("\n".join(lines))
