"""`commtrace exec` traces the ranks under any command, and changes nothing else about it."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

import commtrace
from commtrace.cli import main
from commtrace.tables.reader import read
from tests.support.ranks import TIMEOUT, command, environment, free_port

JOB = """
import os, torch, torch.distributed as dist
attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=int(os.environ["RANK"]),
                        world_size=int(os.environ["WORLD_SIZE"]))
dist.all_reduce(torch.ones(4))
if attempt == "0":
    raise ValueError("once")
dist.barrier()
"""
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1"}
EXEC = ["-m", "commtrace", "exec", "-o", "out", "--"]


def execute(folder, *words, **env):
    (folder / "job.py").write_text(JOB)
    return command(*EXEC, *words, cwd=folder, **env)


def test_each_of_torchruns_attempts_is_a_run(tmp_path):
    torchrun = ["torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options = ["--nproc-per-node=2", "--max-restarts=1"]
    result = execute(tmp_path, sys.executable, "-m", *torchrun, *options, "job.py")
    assert result.returncode == 0, result.stderr
    assert commtrace.load(tmp_path / "out").collectives["op"].to_list() == ["all_reduce", "barrier"] * 2
    assert "ValueError: once" in read(tmp_path / "out", run=0).ranks["message"]
    assert len(list((tmp_path / "out").iterdir())) == 4


def test_a_shell_wrapper_may_start_ranks_bare_or_through_run(tmp_path):
    script = """
        export WORLD_SIZE=2 PYTHONPATH=src:$PYTHONPATH
        RANK=1 "$0" job.py &
        RANK=0 "$0" -m commtrace run -o out job.py && wait $!
    """
    result = execute(tmp_path, "sh", "-c", script, sys.executable)
    assert (result.returncode, result.stderr) == (0, "commtrace: next, run: commtrace report out\n")
    run = commtrace.load(tmp_path / "out")
    assert (run.collectives["rank"].to_list(), run.notes) == ([0, 0, 1, 1], ())


@pytest.fixture
def other_python(tmp_path):
    """An empty environment: its Python, and its folder of packages."""
    venv.create(tmp_path / "env", symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": tmp_path / "env"})
    return tmp_path / "env/bin/python", Path(packages)


# Leaves the folder that commtrace added, and takes out this checkout.
WITHOUT_CHECKOUT = ["sh", "-c", 'PYTHONPATH=${PYTHONPATH%%:*} exec "$@"', "sh"]


def test_a_python_without_commtrace_or_torch_notices_nothing(tmp_path, other_python):
    python, packages = other_python
    (packages / "sitecustomize.py").write_text("print('my own')")
    program = "import sys; print(sys.path, sorted(sys.modules), sys.modules['sitecustomize'].__file__)"
    plain = command(
        "-c",
        f"import os; os.execv({str(python)!r}, [{str(python)!r}, '-c', {program!r}])",
        cwd=tmp_path,
        PYTHONPATH="",
    )
    files = sorted((tmp_path / "env").rglob("*"))
    traced = execute(tmp_path, *WITHOUT_CHECKOUT, python, "-c", program)
    assert (traced.returncode, traced.stdout) == (0, plain.stdout) and plain.stdout.startswith("my own")
    assert sorted((tmp_path / "env").rglob("*")) == files
    nothing, remedy = traced.stderr.splitlines()
    assert "nothing was traced" in nothing and "PYTHONPATH" in remedy


def test_a_python_with_torch_and_without_commtrace_is_traced(tmp_path, other_python):
    python, packages = other_python
    for installed in Path(torch.__file__).parents[1].iterdir():
        if "commtrace" not in installed.name and installed.suffix != ".pth":
            (packages / installed.name).symlink_to(installed)
    # Some environments import torch before commtrace can run.
    (packages / "early.pth").write_text("import torch")
    result = execute(tmp_path, *WITHOUT_CHECKOUT, python, "job.py", **ONE_RANK)
    assert result.returncode == 0, result.stderr
    assert commtrace.load(tmp_path / "out").collectives["source"][0] == f"{tmp_path}/job.py:6"


def test_a_rank_that_cannot_trace_goes_on(tmp_path):
    script = 'rmdir out; touch out; exec "$0" job.py'
    result = execute(tmp_path, "sh", "-c", script, sys.executable, **ONE_RANK)
    assert result.returncode == 0
    assert "the job goes on untraced: cannot write to" in result.stderr.splitlines()[0]


@pytest.mark.parametrize(
    ("script", "status"),
    [("exit 7", 7), ("kill -TERM $$", -signal.SIGTERM), ("kill -KILL $$", -signal.SIGKILL)],
)
def test_it_ends_as_the_command_did(tmp_path, script, status):
    assert execute(tmp_path, "sh", "-c", script).returncode == status


COUNTS_SIGNALS = """
import signal, sys
awaited = [signal.SIGINT, signal.SIGUSR1, signal.SIGTERM]
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGTERM:
    print(signal.Signals(number).name, flush=True)
sys.exit(5)
"""


@contextmanager
def counting_signals(folder):
    words = [sys.executable, *EXEC, sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(
        words, cwd=folder, env=environment(), stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command_once(tmp_path, send, number):
    with counting_signals(tmp_path) as process:
        send(process.pid, number)
        assert process.stdout.readline() == f"{number.name}\n"
        process.terminate()
        assert (process.wait(TIMEOUT), process.stdout.read()) == (5, "")


def test_killing_it_kills_the_command(tmp_path):
    with counting_signals(tmp_path) as process:
        process.kill()
        # The output ends only once the command has gone too.
        assert process.communicate(timeout=TIMEOUT)[0] == ""


def test_the_command_inherits_input_and_descriptors(tmp_path):
    with open(tmp_path / "side", "w") as side:
        program = f"import os; os.write({side.fileno()}, input().encode())"
        words = [sys.executable, *EXEC, sys.executable, "-c", program]
        subprocess.run(words, cwd=tmp_path, env=environment(), input=b"hello", pass_fds=[side.fileno()])
    assert (tmp_path / "side").read_text() == "hello"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "nothing to run"),
        (["--", "absent-launcher"], "absent-launcher: no such command"),
        (["--", "./job.py"], "not executable"),
        (["-o", "job.py", "--", "true"], "job.py: it is not a folder"),
        (["--max-size", "3", "--", "true"], "smallest"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").touch()
    assert main(["exec", *words]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
