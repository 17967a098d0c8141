"""Whatever goes wrong in a command is one line and status 2, since status 1 says that a hang was found."""

import signal
import subprocess
import sys

import polars as pl
import pytest

from commtrace import cli
from tests.support.ranks import ROOT, TIMEOUT, command, environment

RUN = ROOT / "tests/journals/v1"
# `commtrace diagnose`, with a fault in place of its work.
FAULTY = """
import os, resource, signal, sys, types
import commtrace.cli

def limit_memory():
    size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)

def execute(arguments):
    {}

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.modules["commtrace.cli.diagnose"] = types.SimpleNamespace(configure=lambda parser: None, execute=execute)
sys.argv[1:] = ["diagnose"]
sys.exit(commtrace.cli.main())
"""
FAULTS = {
    "raise KeyError('first\\nsecond')": "unexpected KeyError",
    "limit_memory(); [bytes(1000) for _ in range(10**9)]": "out of memory",
    "import numpy; numpy.empty(1 << 50)": "out of memory",
    "import polars; polars.int_range(1 << 45, eager=True)": "out of memory",
    "import polars; polars.int_range(1 << 62, eager=True)": "unexpected PanicException",
    "os.kill(os.getpid(), signal.SIGKILL)": "most likely for running out of memory",
    "os.write(2, b'a library gave up\\nat length'); os._exit(1)": "crashed (status 1): a library gave up;",
    "os.abort()": "crashed (Aborted)",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_one_line_and_status_2(fault):
    result = command("-c", FAULTY.format(fault))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.startswith("commtrace: ") and FAULTS[fault] in line


@pytest.mark.parametrize("name", cli._COMMANDS)
@pytest.mark.parametrize("error", [MemoryError(), ValueError("two\nlines")])
def test_every_command_reports_a_fault(name, error, monkeypatch, capsys):
    def parse(words):
        raise error

    monkeypatch.setattr(cli, "_parse", parse)
    assert cli.main([name]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_a_panic_is_caught_without_a_child_process(monkeypatch, capsys):
    monkeypatch.setattr("commtrace.cli._runs.open_run", lambda *_, **__: pl.int_range(1 << 62, eager=True))
    assert cli.main(["diagnose", str(RUN)]) == 2
    assert "PanicException" in capsys.readouterr().err


def test_the_traceback_is_there_on_request():
    result = command("-c", FAULTY.format("1 / 0"), COMMTRACE_TRACEBACK="1")
    assert result.returncode == 2
    assert ", in execute\n" in result.stderr
    assert "\nZeroDivisionError" in result.stderr


@pytest.mark.parametrize("status", [0, 1])
def test_a_commands_own_status_and_output_are_passed_on(status):
    work = f"print('out'); print('python', file=sys.stderr); os.write(2, b'native'); return {status}"
    result = command("-c", FAULTY.format(work))
    assert (result.returncode, result.stdout, result.stderr) == (status, "out\n", "python\nnative")


def test_help_and_bad_usage_keep_their_status():
    helped, refused = (command("-m", "commtrace", "diff", word) for word in ("--help", "--absent"))
    assert (helped.returncode, refused.returncode) == (0, 2)
    assert "--tolerance" in helped.stdout and "error:" in refused.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_work_too(number):
    # Python sees a signal that comes just before a sleep only once that is over.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + FAULTY.format(
        "import time; print(flush=True); [time.sleep(0.1) for _ in range(6000)]"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=environment(), **pipes) as process:
        process.stdout.readline()
        process.send_signal(number)
        # The pipes close only when the child has ended as well.
        assert process.communicate(timeout=TIMEOUT) == (b"", b"")
    assert process.returncode == -number
