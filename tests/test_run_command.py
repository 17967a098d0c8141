"""`commtrace run` runs a job as Python would, and `commtrace demo` shows it from end to end."""

import pytest

import commtrace
from commtrace.cli import main
from tests.support.ranks import command

SURROUNDINGS = """
import atexit, os, sys
print(sys.argv[1:], __name__, os.path.basename(__file__), sys.path[0], "torch" in sys.modules)
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
"""

JOB = """
import atexit, os, sys
os.environ["TORCH_SHOW_CPP_STACKTRACES"] = "0"
import torch, torch.distributed as dist
dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
atexit.register(dist.barrier)
dist.all_reduce(torch.ones(1))
print([name for name in ("polars", "torch.distributed.tensor", "torch._dynamo") if name in sys.modules])
"""


def run(folder, *words):
    return command("-m", "commtrace", "run", "-o", "out", *words, cwd=folder)


@pytest.mark.parametrize(
    "words",
    [
        ["jobs/job.py", "-o", "x", "--", "-m", "--help"],
        ["-m", "jobs.module", "--max-size", "--", "é"],
        ["jobs"],
    ],
)
def test_the_job_sees_what_it_would_under_python(tmp_path, words):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/job.py").write_text(SURROUNDINGS)
    for name in ("module", "__main__"):
        (tmp_path / f"jobs/{name}.py").write_text(SURROUNDINGS)
    plain, traced = command(*words, cwd=tmp_path), run(tmp_path, *words)
    assert (traced.returncode, traced.stdout) == (0, plain.stdout)
    assert "did not import torch" in traced.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(7)",
        "raise SystemExit('why')",
        "1 / 0",
        "def broken(:",
        "raise MemoryError",
        "raise BrokenPipeError",
        "import commtrace; raise commtrace.CommtraceError('its own')",
    ],
)
def test_the_jobs_status_and_traceback_are_passed_on(tmp_path, ending):
    (tmp_path / "job.py").write_text(ending + "\n")
    plain, traced = command("job.py", cwd=tmp_path), run(tmp_path, "job.py")
    assert (traced.returncode, traced.stderr) == (plain.returncode, plain.stderr)


@pytest.mark.parametrize(
    "ending",
    [
        "import asyncio; raise asyncio.CancelledError('why')",
        "import sys; sys.excepthook = None; 1 / 0",
        "import sys; sys.stdout.close()",
    ],
)
def test_an_odd_ending_is_not_taken_for_a_bug_of_commtrace(tmp_path, ending):
    (tmp_path / "job.py").write_text(ending + "\n")
    plain, traced = command("job.py", cwd=tmp_path), run(tmp_path, "job.py")
    assert traced.returncode == plain.returncode
    assert "unexpected" not in traced.stderr


def test_tracing_lasts_to_the_exit_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    traced = run(tmp_path, "job.py")
    assert (traced.returncode, traced.stdout) == (0, "[]\n")
    assert traced.stderr.endswith("commtrace report out\n")
    calls = commtrace.load(tmp_path / "out").collectives
    assert calls.select("rank", "op", "stack").rows() == [
        (0, "all_reduce", [f"{tmp_path}/job.py:7"]),
        (0, "barrier", None),
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "nothing to run"),
        (["absent.py"], "absent.py: no such file"),
        (["-m", "absent.job"], "no module named 'absent'"),
        (["-o", "job.py", "job.py"], "job.py: it is not a folder"),
        (["--max-size", "3", "job.py"], "smallest"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "job.py").write_text("raise AssertionError")
    assert main(["run", *words]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


def test_the_demo_traces_reports_and_exports(tmp_path):
    demo = command("-m", "commtrace", "demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stderr
    assert "[P] -> [R]" in demo.stdout and "runs/demo/train.py:" in demo.stdout
    assert (tmp_path / "runs/demo/demo.pftrace").stat().st_size > 10_000
    assert commtrace.load(tmp_path / "runs/demo").collectives["rank"].unique().sort().to_list() == [0, 1]
