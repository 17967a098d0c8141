"""`commtrace bench`: what each redistribution costs on this backend and device."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import polars as pl
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from commtrace.analysis.network import saved
from commtrace.analysis.network.curves import curves_of
from commtrace.bench import sweep, table
from commtrace.capture.native.build import ensure_built
from commtrace.cli._launch import add_process_count, options_for_ranks, torchrun_command
from commtrace.cli._runs import tell
from commtrace.errors import CommtraceError
from commtrace.output import replacing
from commtrace.report import terminal
from commtrace.report.sections import Report

_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OF_REDISTRIBUTIONS = ("src", "dst", "mesh", "sizes", "dtypes", "shards", "rounds", "json", "output", "plot")


def configure(parser: argparse.ArgumentParser) -> None:
    add_process_count(parser)
    parser.add_argument("--backend", choices=("gloo", "nccl"), help="default: nccl on cuda, gloo on cpu")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    cases = parser.add_argument_group("cases", "A LIST has commas or spaces between its items.")
    for name, summary in {
        "--src": "placements to start from, such as S0,P or '[S0,R]' (default: all)",
        "--dst": "placements to end in (default: all)",
        "--mesh": "mesh shapes, such as 8,2x4 (default: a line, and the squarest grid)",
        "--sizes": "such as 1MiB, or a shape: 1024x4096 (default: 4KiB,128KiB,2MiB; on a grid, 128KiB)",
        "--dtypes": "default: float32,bfloat16; on a grid, float32",
    }.items():
        cases.add_argument(name, nargs="+", action="extend", metavar="LIST", help=summary)
    cases.add_argument("--shards", choices=("even", "uneven"), help="default: both")
    cases.add_argument(
        "--rounds", type=int, metavar="N", help="timed rounds a case (default: 3 to 201, as fit 10 s in all)"
    )
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print JSON in place of the table")
    output.add_argument("-o", "--output", metavar="FILE", help="also write the table, as .csv or .parquet")
    output.add_argument("--plot", metavar="FILE", help="also draw the results, as .png, .svg or .pdf")
    output.add_argument(
        "--save-network",
        metavar="FILE",
        help="measure each collective in place of the redistributions, and write a file for --network",
    )


def execute(arguments: argparse.Namespace) -> int:
    chosen = _sweep(arguments)
    if arguments.rounds is not None and arguments.rounds < 1:
        raise CommtraceError(f"--rounds must be at least 1, not {arguments.rounds}")
    given = [name for name in _OF_REDISTRIBUTIONS if getattr(arguments, name) not in (None, False)]
    if arguments.save_network is not None and given:
        raise CommtraceError(f"--save-network chooses its own cases and output; leave out --{given[0]}")
    is_rank = all(name in os.environ for name in _LAUNCHER_VARIABLES)
    # Other hosts need not have the outputs' folders.
    if not is_rank or os.environ["RANK"] == "0":
        _check_outputs(arguments)
    if is_rank and arguments.nproc_per_node is not None:
        raise CommtraceError("this is already a rank of a job; under torchrun, leave out --nproc-per-node")
    if not is_rank and arguments.nproc_per_node is None:
        raise CommtraceError(
            "no ranks; add --nproc-per-node 2, or run: torchrun --nproc-per-node 2 -m commtrace bench"
        )
    try:
        if not is_rank:
            return _start_ranks(arguments, chosen)
        return _run_rank(arguments, chosen) if arguments.save_network is None else _save_network(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _sweep(arguments: argparse.Namespace) -> sweep.Sweep:
    def items(option: str, parse: Callable[[str], Any]) -> list[Any]:
        try:
            return [
                parse(item) for word in getattr(arguments, option) or () for item in sweep.split_list(word)
            ]
        except CommtraceError as error:
            raise CommtraceError(f"--{option}: {error}") from None

    return sweep.Sweep(
        meshes=items("mesh", sweep.parse_mesh),
        src=items("src", sweep.parse_layout),
        dst=items("dst", sweep.parse_layout),
        sizes=items("sizes", sweep.parse_size),
        dtypes=items("dtypes", sweep.parse_dtype),
        even=None if arguments.shards is None else arguments.shards == "even",
    )


class _Rehearsed(Exception):
    pass


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Go as far with each file as can be undone."""
    outputs = (arguments.output, table.TABLE_FORMATS), (arguments.plot, table.PLOT_FORMATS)
    for path, formats in outputs:
        if path is not None:
            table.format_among(formats, path)
    for path in (arguments.output, arguments.plot, arguments.save_network):
        if path is None:
            continue
        # Opening and closing a pipe would end its reader.
        if not (os.path.exists(path) and Path(path).is_fifo()):
            with suppress(_Rehearsed), replacing(path):
                raise _Rehearsed


def _start_ranks(arguments: argparse.Namespace, chosen: sweep.Sweep) -> int:
    if arguments.nproc_per_node.isdecimal():
        chosen.cases(int(arguments.nproc_per_node))
    if arguments.save_network is None:
        ensure_built()
    from commtrace.bench.launch import count_ranks, run_here
    from commtrace.bench.ranks import choose

    world_size = count_ranks(arguments.nproc_per_node)
    chosen.cases(world_size)
    choose(arguments.backend, arguments.device, world_size)
    return run_here(torchrun_command(str(world_size), ["bench", *options_for_ranks(arguments)]))


def _run_rank(arguments: argparse.Namespace, chosen: sweep.Sweep) -> int:
    """Rank 0 alone prints, writes and sets the status: torchrun would end it early if another failed."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    cases = chosen.cases(world_size)
    ensure_built()
    stdout = _take_stdout()
    from commtrace.bench.measure import measure
    from commtrace.bench.ranks import TORCH_VERSION, choose, connect

    backend, device = choose(arguments.backend, arguments.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    ranks = connect(backend, device)
    with _progress(shown=rank == 0) as advance:
        results, notes = measure(cases, ranks, arguments.rounds, advance)
    ranks.disconnect()
    if rank != 0:
        return 0
    if results.is_empty():
        raise CommtraceError(f"no case could be measured. {' '.join(notes)}")
    report = {
        "world_size": world_size,
        "backend": backend,
        "device": device,
        "torch_version": TORCH_VERSION,
        "notes": notes + chosen.notes(world_size),
        "cases": results.to_dicts(),
    }
    return _deliver(arguments, report, results, stdout)


def _save_network(arguments: argparse.Namespace) -> int:
    if int(os.environ["WORLD_SIZE"]) < 2:
        raise CommtraceError("--save-network needs at least two ranks")
    from commtrace.bench.network import measure_network
    from commtrace.bench.ranks import TORCH_VERSION, choose, connect

    backend, device = choose(arguments.backend, arguments.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    ranks, is_first = connect(backend, device), os.environ["RANK"] == "0"
    with _progress(shown=is_first) as advance:
        curves = curves_of(measure_network(ranks, advance))
    ranks.disconnect()
    if is_first:
        about = {"backend": backend, "device": device, "torch_version": TORCH_VERSION}
        with replacing(arguments.save_network) as file:
            file.write(saved.to_text(curves, about).encode())
        tell(f"Wrote {arguments.save_network}")
    return 0


def _take_stdout() -> IO[str]:
    """The real stdout. From here on, what anything else prints to it, as NCCL and Gloo do, goes to stderr."""
    sys.stdout.flush()
    real = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)
    return real


@contextmanager
def _progress(shown: bool) -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, or else a line a quarter. No thread draws it: one would disturb the times."""
    console = terminal.console(sys.stderr)
    has_bar = shown and sys.stderr.isatty() and console.is_interactive
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not has_bar) as bar:
        task = bar.add_task("Finding the cases", total=None)

        def advance(activity: str, done: int, total: int) -> None:
            parts = 100 if has_bar else 4
            if not shown or done * parts // total == (done - 1) * parts // total:
                return
            if has_bar:
                bar.update(task, description=activity, completed=done, total=total, refresh=True)
            else:
                tell(f"{activity}: {done:,} of {total:,} cases")

        yield advance


def _deliver(arguments: argparse.Namespace, report: Report, results: pl.DataFrame, stdout: IO[str]) -> int:
    # Neither a reader that has left nor a file that fails may cost the other its results.
    with suppress(BrokenPipeError), stdout:
        if arguments.json:
            print(json.dumps(report, indent=2), file=stdout)
        else:
            table.render(report, terminal.console(stdout))
    if arguments.output is not None:
        table.write_table(results, arguments.output)
        tell(f"Wrote {arguments.output}")
    if arguments.plot is not None:
        from commtrace.bench.plot import write_plot

        write_plot(report, arguments.plot)
        tell(f"Wrote {arguments.plot}")
    wrong = results.filter(~results["correct"])
    if wrong.height:
        tell(f"commtrace: wrong results: {wrong.height:,}, first {wrong['src'][0]} -> {wrong['dst'][0]}")
    return 1 if wrong.height else 0
