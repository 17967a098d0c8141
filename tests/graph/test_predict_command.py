import json

import pytest

from commtrace.cli import main
from commtrace.tables.stored import StoredRun
from tests.support.generated_runs import MS, Job
from tests.support.ranks import ROOT


@pytest.fixture
def predict(monkeypatch, capsys):
    job = Job(2, jitter=0)
    for _ in range(5):
        job.compute(10 * MS)
        job.collective(
            numel=10**6,
            transfer=8 * MS,
            source="/a/[b]/utils.py:5",
            stack="/a/[b]/utils.py:5\0/a/train.py:20",
        )
        job.collective(
            numel=10**6, transfer=2 * MS, source="/a/c/utils.py:5", stack="/a/c/utils.py:5\0/a/train.py:30"
        )
        job.step()
    monkeypatch.setattr("commtrace.cli._runs.open_run", lambda *_, **__: StoredRun(job.tables()))

    def run(*words):
        status = main(["predict", "runs", *words])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("words", "step", "transfers"),
    [
        ([], 20, 10),
        (["--no-stragglers"], 20, 10),
        (["--bandwidth", "2"], 15, 5),
        (["--bandwidth", "inf", "--steps", "2-3"], 10, 0),
        (["--without", "[b]/utils.py:5"], 12, 2),
        (["--without", "./train.py:30"], 18, 8),
        (["--without", "/a/train.py:20", "--bandwidth", "0.5"], 14, 4),
        (["--without", "train.py:20", "--without", ".../c/utils.py:5"], 10, 0),
    ],
)
def test_json(predict, words, step, transfers):
    status, output = predict("--json", *words)
    figures = [json.loads(output)[key] for key in ("recorded_step_ns", "predicted_step_ns", "transfer_ns")]
    assert (status, figures) == (0, [20 * MS, step * MS, transfers * MS])


def test_text(predict):
    _, output = predict("--without", "[b]/utils.py:5")
    assert "Without the calls from [b]/utils.py:5" in output
    assert "A typical step 20.0 ms 12.0 ms -40.0%" in " ".join(output.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *((["--bandwidth", text], "is not a positive factor") for text in ("0", "-1", "nan", "2x", "")),
        (["--without", "train.py"], "is not a file and a line"),
        (["--without", "rain.py:20"], "no call comes from rain.py:20"),
        (["--without", "train.py:29"], "some come from /a/train.py:30, /a/train.py:20"),
        (["--without", "utils.py:5"], "could be /a/[b]/utils.py:5 or /a/c/utils.py:5"),
    ],
)
def test_bad_options_get_one_line(predict, words, message):
    status, output = predict(*words)
    assert status == 2 and message in output and output.count("\n") == 1


def test_a_format_1_journal_is_replayed(capsys):
    assert main(["predict", str(ROOT / "tests/journals/v1"), "--json"]) == 0
    prediction = json.loads(capsys.readouterr().out)
    assert prediction["predicted_step_ns"] == prediction["recorded_step_ns"] > 0
