"""Runs a script or a module as Python would, traced from its import of torch to its exit."""

import argparse
import atexit
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import shlex
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from commtrace.api import Tracer
from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.fake_world import check_fake_world, enter_fake_world
from commtrace.capture.limits import check_stall_after, parse_size, refuse_unless_full
from commtrace.capture.native.build import ensure_built
from commtrace.cli._failures import describe
from commtrace.cli._launch import add_process_count, options_for_ranks, torchrun_command
from commtrace.errors import CommtraceError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "commtrace run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "-o", "--output", default="runs", metavar="DIR", help="the run's folder (default: runs)"
    )
    add_process_count(parser)
    parser.add_argument(
        "--fake-world-size",
        type=int,
        metavar="N",
        help="run one process as rank 0 of N on torch's fake backend, which moves no data",
    )
    parser.add_argument(
        "--max-size", metavar="SIZE", help="drop a rank's oldest records beyond this (default: 1GiB)"
    )
    parser.add_argument(
        "--stall-after",
        type=float,
        metavar="SECONDS",
        help="save a rank's Python stacks after so long without progress (default: 60; 0 for never)",
    )
    parser.add_argument(
        "--log-dispatch",
        action="store_true",
        help="print a line on entering and leaving each DTensor operator",
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, with its arguments")


def execute(arguments: argparse.Namespace) -> int:
    # argparse hands whatever follows a `--` to the positional argument.
    words = [*(arguments.module or ()), *arguments.script]
    words = words[1:] if words[:1] == ["--"] else words
    is_module = arguments.module is not None
    _check_program(words, is_module)
    parse_size(arguments.max_size)
    check_stall_after(arguments.stall_after)
    if arguments.fake_world_size is not None:
        check_fake_world(arguments.fake_world_size, arguments.nproc_per_node)
    _check_writable(Path(arguments.output))
    ensure_built()
    if arguments.fake_world_size is not None:
        enter_fake_world(arguments.fake_world_size)
    if arguments.nproc_per_node is not None:
        options = options_for_ranks(arguments, "module", "script")
        command = torchrun_command(arguments.nproc_per_node, ["run", *options, *["-m"] * is_module, *words])
        os.execv(command[0], command)
    return _TracedJob(arguments).run(words, is_module)


class _TracedJob:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._folder = Path(arguments.output).absolute()
        self._tracer: Tracer | None = None
        self._pid = os.getpid()

    def run(self, words: list[str], is_module: bool) -> int:
        # Before the job registers its own handlers, which may communicate, so that it runs after them.
        atexit.register(self._finish)
        ImportWatcher("torch", self._start)
        try:
            _run_program(words, is_module)
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                try:
                    self._finish(error)
                except Exception as fault:  # ours, which must not take the place of the job's
                    print(f"commtrace: warning: {describe(fault)}", file=sys.stderr)
            if not isinstance(error, Exception):
                raise
            _report_as_python_would(error)
            return 1
        return 0

    def _start(self, torch: ModuleType) -> None:
        if os.getpid() != self._pid:
            return
        try:
            self._tracer = Tracer(
                self._folder, self._arguments.max_size, self._arguments.stall_after
            ).__enter__()
            if self._arguments.log_dispatch:
                from commtrace.debug.dispatch_log import print_until_exit

                print_until_exit()
        except CommtraceError as error:
            print(f"commtrace: warning: the job goes on untraced: {error}", file=sys.stderr)

    def _finish(self, error: BaseException | None = None) -> None:
        atexit.unregister(self._finish)
        if os.getpid() != self._pid:
            return
        if self._tracer is not None:
            self._tracer.__exit__(None, error, None)
        if os.environ.get("RANK", "0") != "0":
            return
        if self._tracer is not None:
            command = "report" if error is None else "diagnose"
            print(
                f"commtrace: next, run: commtrace {command} {shlex.quote(self._arguments.output)}",
                file=sys.stderr,
            )
        elif error is None and "torch" not in sys.modules:
            print("commtrace: nothing was traced, since the job did not import torch", file=sys.stderr)


def _check_program(words: list[str], is_module: bool) -> None:
    if not words:
        raise CommtraceError("nothing to run; give a script, or -m and a module")
    if not is_module:
        if not os.path.exists(words[0]):
            raise CommtraceError(f"cannot run {words[0]}: no such file")
        return
    _set_import_root(os.getcwd())
    # Only the top package, since finding a submodule would import it.
    package = words[0].partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise CommtraceError(f"cannot run {words[0]}: no module named {package!r}")


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        refuse_unless_full(folder, error)


def _set_import_root(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def _run_program(words: list[str], is_module: bool) -> None:
    # runpy's public functions would take __main__ away again before the job's threads and exit handlers end.
    # This one is what the interpreter itself calls.
    run_as_main = vars(runpy)["_run_module_as_main"]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=sys.modules["builtins"], __annotations__={})
    sys.argv = list(words)
    path = os.path.abspath(words[0])
    if is_module:
        run_as_main(words[0])
    elif pkgutil.get_importer(path) is not None:  # a folder or an archive
        _set_import_root(path)
        run_as_main("__main__", alter_argv=False)
    else:
        _set_import_root(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _report_as_python_would(error: Exception) -> None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    try:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    except Exception as failure:  # the job's own hook is broken; this shows both errors
        sys.__excepthook__(type(failure), failure, failure.__traceback__)
