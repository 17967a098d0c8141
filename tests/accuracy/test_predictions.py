"""The benchmark compares each prediction with the variant in which the change was made."""

import json

from benchmarks import predictions


def test_errors_are_of_the_new_step(tmp_path, monkeypatch, capsys):
    for variant, step_ms in {"base": 400, "fast_links": 250, "no_exposed": 320}.items():
        for number, noise_ms in enumerate((0, 0, 900)):
            folder = tmp_path / "hosts-ddp" / variant / str(number)
            folder.mkdir(parents=True)
            by_rank = [[(step_ms + noise_ms + skew_ms) * 10**6] * 4 for skew_ms in (-10, 10)]
            (folder / "measured.json").write_text(json.dumps({"steps_ns": by_rank, "exposed_call": "a.py:7"}))
    answers = {("base", "--bandwidth", "2"): 275e6, ("base", "--without", "a.py:7"): 304e6}
    monkeypatch.setattr(
        predictions, "_predict", lambda trace, options: answers[(trace.parent.name, *options)]
    )

    predictions.evaluate(tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert lines[2:4] == [
        "| hosts-ddp | Links twice as fast | 400 | 275 | 250 | +10.0% |",
        "| hosts-ddp | Exposed call deleted | 400 | 304 | 320 | -5.0% |",
    ]
    assert lines[-1] == "all: 2 cases, median error 7.5%, worst 10.0%. Predicting no change: 42.5% and 60.0%."
