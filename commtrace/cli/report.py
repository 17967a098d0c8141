"""`commtrace report`: what moved, what caused it and what it cost."""

import argparse
import json
import sys

from commtrace.cli import _network, _runs
from commtrace.report import terminal
from commtrace.report.document import SCREEN_LINES, render, render_screen, summarise
from commtrace.report.long_run import read_run
from commtrace.report.sections import Report
from commtrace.report.sections.network import with_network

_MOST_COMMAND_LINES = 10


def configure(parser: argparse.ArgumentParser) -> None:
    _runs.add_run_options(parser)
    _runs.add_selection_options(parser)
    _network.add_network_options(parser)
    parser.add_argument("--all", action="store_true", help="print every section, and not just one screen")
    parser.add_argument("--json", action="store_true", help="print the same numbers, and every row, as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write one offline page, with charts")


def execute(arguments: argparse.Namespace) -> int:
    network = _network.network_of(arguments)
    stored, selection = _runs.open_selected(arguments)
    with _runs.progress("Reading") as advance:
        reported = read_run(stored, selection, advance, charts=arguments.html is not None)
    with _runs.progress("Adding up") as advance:
        report = summarise(reported, advance)
        if network is not None:
            report = with_network(report, reported, network)
    if arguments.html is not None:
        # Plotly and Jinja are slow to import.
        from commtrace.report.html.page import write_page

        with _runs.progress("Drawing"):
            write_page(report, reported, arguments.path, arguments.html)
        _runs.tell(f"Wrote {arguments.html}")
    if arguments.json:
        json.dump(report, sys.stdout, indent=2)
        print()
        return 0
    console = terminal.console()
    purpose, words = _next_command(report, arguments)
    command = terminal.command_line(words, console.width)
    if arguments.all:
        render(report, console)
    else:
        if len(command.splitlines()) > _MOST_COMMAND_LINES:
            command = terminal.command_line([*words[:2], "DIR"])
        # A heading takes two lines.
        render_screen(report, console, SCREEN_LINES - 2 - len(command.splitlines()))
    console.print(terminal.heading(purpose, "" if arguments.all else "(--all prints the whole report)"))
    console.print(command, soft_wrap=True)
    return 0


def _next_command(report: Report, arguments: argparse.Namespace) -> tuple[str, list[str]]:
    if report["problems"]:
        return "Next, see the problems in full:", _runs.same_run("diagnose", arguments, ["run"])
    if report["all_ranks"]["pending"] or report["all_ranks"]["failed"]:
        return "Next, find out why calls did not finish:", _runs.same_run("diagnose", arguments, ["run"])
    has_no_timeline = report["history"] and not report["by_step"]
    options = () if has_no_timeline else _runs.SELECTION_OPTIONS
    return "Next, see the timeline in Perfetto:", _runs.same_run("view", arguments, ["run", *options])
