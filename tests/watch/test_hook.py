"""The user's command gets the event on its input alone, and cannot hold the watch up."""

import json
import shlex

from commtrace.watch import hook
from commtrace.watch.events import Event
from commtrace.watch.snapshot import Trouble


def run(command, message="text"):
    told = []
    runner = hook.Hook(command, told.append)
    runner.start(Event("began", Trouble("problem", "raised", (3,), message), message))
    runner.finish()
    return told


def test_the_jobs_text_reaches_it_as_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = "'; touch a; $(touch b) `touch c` {message} %s \n\udcff" + "x" * 300_000
    assert run("cat > event.json", message) == []
    assert [path.name for path in tmp_path.iterdir()] == ["event.json"]
    row = json.loads((tmp_path / "event.json").read_text())
    assert row == {"state": "began", "kind": "raised", "ranks": [3], "message": message}


def test_its_output_and_its_failure_are_told():
    assert run("echo one; echo two >&2; exit 3") == [
        "--on-problem: one",
        "--on-problem: two",
        "--on-problem failed for raised, with status 3",
    ]
    assert run("kill -9 $$") == ["--on-problem failed for raised, with signal 9"]


def test_one_that_neither_reads_nor_ends_is_left_running(tmp_path, monkeypatch):
    monkeypatch.setattr(hook, "_LAST_WAIT_SECONDS", 0)
    flag = tmp_path / "flag"
    flag.touch()
    try:
        (line,) = run(f"while test -e {shlex.quote(str(flag))}; do sleep 0.1; done", "x" * 300_000)
    finally:
        flag.unlink()
    assert "left running" in line
