"""The command as a process: beside a real elastic job, on a terminal, and when it is ended from outside."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from commtrace import cli
from tests.support.ranks import TIMEOUT, command, environment, free_port
from tests.watch.staged import SECOND, Stage

# The first attempt fails. The second is slow to start, which must not be taken for the end.
ELASTIC_JOB = """
import os, time
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
time.sleep(10 * attempt)
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=2)
for step in range(20):
    dist.all_reduce(torch.ones(1))
    time.sleep(0.1)
    if (attempt, rank, step) == (0, 1, 15):
        raise ValueError("a corrupt sample")
dist.destroy_process_group()
"""


@contextmanager
def watching(folder, *options, stdout=subprocess.PIPE, **env):
    words = [sys.executable, "-m", "commtrace", "watch", str(folder), *options]
    settings = {"stderr": subprocess.PIPE, "text": True, "cwd": folder.parent, "env": environment(**env)}
    with subprocess.Popen(words, stdout=stdout, **settings) as process:
        try:
            assert "Waiting for a job" in process.stderr.readline()
            yield process
        finally:
            process.kill()


def test_it_follows_a_real_restart_and_ends_with_the_job(tmp_path):
    (tmp_path / "train.py").write_text(ELASTIC_JOB)
    with watching(tmp_path / "run", "--json", "--on-problem", "cat >> hook.json") as watch:
        torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        job = command("-m", *torchrun, "-m", "commtrace", "run", "-o", "run", "train.py", cwd=tmp_path)
        assert job.returncode == 0, job.stderr
        output, errors = watch.communicate(timeout=TIMEOUT)
    began, ended = map(json.loads, output.splitlines())
    assert (watch.returncode, errors) == (0, "")
    assert (began["state"], began["kind"], began["ranks"]) == ("began", "raised", [1])
    assert "a corrupt sample" in began["message"]
    assert ended == began | {"state": "ended", "message": "The job was restarted."}
    assert json.loads((tmp_path / "hook.json").read_text()) == began


def test_it_ends_when_its_reader_has_gone_though_it_has_nothing_to_say(tmp_path):
    with watching(tmp_path / "run") as watch:
        watch.stdout.close()
        assert (watch.wait(TIMEOUT), watch.stderr.read()) == (0, "")


def test_on_a_terminal_it_draws_and_ctrl_c_leaves_the_cursor_visible(tmp_path):
    ours, theirs = pty.openpty()
    with watching(tmp_path / "run", stdout=theirs, TERM="xterm", COLUMNS="80", LINES="24") as watch:
        os.close(theirs)
        job = Stage(tmp_path / "run").start(heartbeat_period_ns=2 * SECOND)
        job.advance(job.clock + 3 * SECOND)
        shown = b""
        while b"Step time" not in shown:
            shown += os.read(ours, 4096)
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(TIMEOUT), watch.stderr.read()) == (-signal.SIGINT, "")
    os.close(ours)
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([__file__], "not a folder of journals"),
        (["run", "--address", "127.0.0.1"], "needs --port"),
        (["run", "--on-problem", " "], "needs a command"),
        (["run", "--link", "400Gbit"], "needs --network"),
    ],
)
def test_bad_usage_gets_one_line(words, cause, capsys):
    assert cli.main(["watch", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
