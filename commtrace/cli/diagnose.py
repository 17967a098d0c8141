"""`commtrace diagnose`: why a job hangs or died, and which rank is at fault."""

import argparse
import json
from typing import NamedTuple

from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.parts import ending_of, parts_of
from commtrace.analysis.problems.diagnosis import Diagnosis
from commtrace.analysis.problems.excerpt import Excerpt
from commtrace.analysis.problems.liveness import watch
from commtrace.analysis.slowdowns import Slowdown
from commtrace.analysis.slowdowns.ongoing import ongoing_slowdowns
from commtrace.cli import _runs
from commtrace.report import terminal
from commtrace.report.sections import problems
from commtrace.report.sections import slowdowns as slowdown_section
from commtrace.report.wait_picture import text as wait_picture
from commtrace.tables.part import Part
from commtrace.tables.schema import Tables
from commtrace.tables.stored import WHOLE, StoredRun
from commtrace.tables.text import counted


def configure(parser: argparse.ArgumentParser) -> None:
    _runs.add_run_options(parser)
    parser.add_argument("--json", action="store_true", help="print the problems as JSON")


class Examination(NamedTuple):
    tables: Tables  # of a long run, an excerpt
    diagnosis: Diagnosis
    calls: int
    slowdowns: list[Slowdown]  # those that are going on, in a job that runs and has no problem


def examine(arguments: argparse.Namespace) -> Examination:
    stored, pieces, ending = _read_ending(arguments)
    with _runs.progress("Watching the heartbeats"):
        liveness = watch(ending)
    running = liveness.running
    if liveness.outdated:
        watched = set(ending.ranks["rank"])
        del ending  # so that it is not in memory twice
        stored, pieces, ending = _read_ending(arguments)
        running = running | (set(ending.ranks["rank"]) - watched)
    excerpt = Excerpt()
    with _runs.progress("Comparing the ranks") as advance:
        for done, part in enumerate(pieces):
            advance(done, len(pieces))
            excerpt.add(join_ranks(stored.read(part)))
        tables = excerpt.with_ending(ending, is_complete=True)
        diagnosis = Diagnosis.of(tables, running, liveness.frozen)
        slowdowns = _going_on(ending) if running and not diagnosis.problems else []
    return Examination(tables, diagnosis, excerpt.calls or tables.collectives.height, slowdowns)


def _read_ending(arguments: argparse.Namespace) -> tuple[StoredRun, list[Part], Tables]:
    """With the parts that are left to check. A run of one part is its own ending."""
    stored = _runs.opened(arguments)
    if len(pieces := parts_of(stored)) == 1:
        return stored, [], _runs.read_joined(stored, WHOLE)
    return stored, pieces, _runs.read_joined(stored, ending_of(stored))


def _going_on(tables: Tables) -> list[Slowdown]:
    """Those with a culprit, by the measure of `watch`."""
    serious = (each.slowdown for each in ongoing_slowdowns(build_graph(tables)) if each.spell.is_serious)
    return [slowdown for slowdown in serious if slowdown.stragglers or slowdown.kind == "slow_link"]


def execute(arguments: argparse.Namespace) -> int:
    tables, diagnosis, calls, slowdowns = examine(arguments)
    found = problems.keys_of(diagnosis)
    notes = [*tables.notes, *diagnosis.working]
    if arguments.json:
        print(json.dumps({**found, "notes": [*notes, *(each.message for each in slowdowns)]}, indent=2))
        return int(bool(diagnosis.problems))
    console = terminal.console()
    is_running = any(status.state == "running" for status in diagnosis.ranks.values())
    size = f"{counted(tables.ranks.height, 'rank')} and {counted(calls, 'call')}"
    verdict = " and ".join(counted(len(rows), key.removesuffix("s")) for key, rows in found.items() if rows)
    headline = f"{verdict or 'No problems'} in {size}"
    if slowdowns:
        slow = counted(len(slowdowns), "slowdown")
        headline = f"{headline}, and {slow}" if verdict else f"No hang or failure in {size}, but {slow}"
    console.print(terminal.plain(f"{headline}." + " The job is still running." * is_running, "bold"))
    for note in notes:
        console.print(terminal.plain(f"Note: {note}", "yellow"))
    for piece in (*problems.render(found), *wait_picture.render(tables, diagnosis)):
        console.print(piece, soft_wrap=True)
    if slowdowns:
        rows = [slowdown.as_row() for slowdown in slowdowns]
        for piece in slowdown_section.brief({"slowdowns": rows, "steps": tables.steps["complete"].sum()}):
            console.print(piece)
        console.print(terminal.heading("Next, follow it as it goes on:"))
        console.print(terminal.command_line(_runs.same_run("watch", arguments, [])), soft_wrap=True)
    elif not verdict:
        console.print(terminal.heading("Next, see where the time went:"))
        console.print(terminal.command_line(_runs.same_run("report", arguments, ["run"])), soft_wrap=True)
    return int(bool(diagnosis.problems))
