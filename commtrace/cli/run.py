"""Runs a script or a module as Python would, traced from its import of torch, and follows its children."""

import argparse
import atexit
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
from types import ModuleType

from commtrace.capture import fake_world
from commtrace.capture.compat.imports import ImportWatcher
from commtrace.capture.following.command import Command
from commtrace.capture.native.build import ensure_built
from commtrace.cli import _tracing
from commtrace.cli._environment import pass_on
from commtrace.cli._failures import describe
from commtrace.cli._following import follow
from commtrace.cli._launch import LOCAL_RANK_FLAGS, add_process_count, options_for_ranks, torchrun_command
from commtrace.errors import CommtraceError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "commtrace run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    _tracing.add_trace_options(parser)
    add_process_count(parser)
    parser.add_argument(
        "--fake-world-size",
        type=int,
        metavar="N",
        help="run one process as a rank of N on torch's fake backend, which moves no data",
    )
    parser.add_argument(
        "--fake-rank", type=int, metavar="N", help="which rank of the fake world (default: 0)"
    )
    parser.add_argument(
        "--ranks-per-host", type=int, metavar="N", help="how many of its ranks share a host (default: all)"
    )
    for spelling in LOCAL_RANK_FLAGS:
        parser.add_argument(
            spelling, dest="local_rank", type=f"{spelling}={{}}".format, help=argparse.SUPPRESS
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
    if arguments.local_rank is not None:
        # Where the launcher would have put it without commtrace.
        words.insert(1, arguments.local_rank)
    world = _fake_world(arguments)
    command = _tracing.command_of(arguments)
    ensure_built()
    if world is not None:
        world.enter([*["-m"] * is_module, *words])
    if arguments.nproc_per_node is not None:
        options = options_for_ranks(arguments, "module", "script", "local_rank")
        torchrun = torchrun_command(arguments.nproc_per_node, ["run", *options, *["-m"] * is_module, *words])
        os.execv(torchrun[0], torchrun)
    return _TracedJob(command, arguments.output).run(words, is_module)


def _fake_world(arguments: argparse.Namespace) -> fake_world.FakeWorld | None:
    details = arguments.fake_rank, arguments.ranks_per_host
    if arguments.fake_world_size is not None:
        return fake_world.FakeWorld.of(arguments.fake_world_size, *details, arguments.nproc_per_node)
    if details != (None, None):
        raise CommtraceError("--fake-rank and --ranks-per-host describe a fake world; add --fake-world-size")
    return None


class _TracedJob:
    def __init__(self, command: Command, output: str) -> None:
        self._output = output
        is_root = _tracing.is_outermost(command)
        self._speaks = is_root and (fake_world.is_entered() or _tracing.is_first_task())
        self._is_one_of_many = "TORCHELASTIC_RUN_ID" in os.environ
        self._failed = False
        # Exit handlers run in reverse: the job's, then the trace's, then this one.
        atexit.register(self._conclude)
        self._trace = follow(command, is_root=is_root)
        pass_on(command)

    def run(self, words: list[str], is_module: bool) -> int:
        pid = os.getpid()
        # A forked child that imports torch waits for a process group, as any other child does.
        ImportWatcher("torch", lambda _: self._trace.start() if os.getpid() == pid else None)
        try:
            _run_program(words, is_module)
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                self._failed = True
                try:
                    self._trace.stop(error)
                except Exception as fault:  # ours, which must not take the place of the job's
                    _tracing.say(f"warning: {describe(fault)}")
            if not isinstance(error, Exception):
                raise
            _report_as_python_would(error)
            return 1
        return 0

    def _conclude(self) -> None:
        if not (self._speaks and self._trace.is_root):
            return
        has_torch = "torch" in sys.modules
        if self._is_one_of_many and has_torch:
            # Its peers may still be at work, and their journals can be many.
            _tracing.suggest_next(self._output, failed=self._failed)
        elif not _tracing.conclude(self._trace.command, self._output, failed=self._failed) and not (
            has_torch or self._failed
        ):
            _tracing.say(
                "nothing was traced, since the job did not import torch, "
                "and no process that commtrace could follow joined a process group"
            )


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
