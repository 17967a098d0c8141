import io
import json
import os
import random
import subprocess
from collections import defaultdict

import pytest
from rich.cells import cell_len

from commtrace.analysis.join.ranks import join_ranks
from commtrace.report import terminal
from commtrace.report.document import render, summarise
from commtrace.report.sections import ReportedRun
from tests.export.runs import AWKWARD, call, redistribution, tables, write_job


def report_of(run):
    run = join_ranks(run)
    return json.loads(json.dumps(summarise(ReportedRun(run, run)), allow_nan=False))


def text_of(run):
    output = io.StringIO()
    render(report_of(run), terminal.console(output))
    return output.getvalue()


def line_with(text, part):
    return " ".join(next(line for line in text.splitlines() if part in line).split())


@pytest.mark.parametrize(
    ("key", "columns"),
    [
        ("by_op", ["op"]),
        ("by_group", ["op", "group"]),
        ("by_cause", ["cause"]),
        ("by_mesh_dim", ["mesh_dim"]),
        ("call_sites", ["op", "cause", "mesh_dim", "source"]),
    ],
)
def test_totals_are_the_mean_over_the_ranks_that_called(key, columns, monkeypatch):
    monkeypatch.setattr("commtrace.analysis.calls._BATCH_ROWS", 70)
    pick = random.Random(0).choice
    calls = [
        call(
            pick(range(20)),
            0,
            pick(range(1, 10**6)),
            pick(["all_reduce", "send"]),
            group=pick("012"),
            cause=pick(["ddp", "user"]),
            mesh_dim=pick(["tp", None]),
            source=pick(["a.py:1", "a.py:2", None]),
            out_bytes=pick([None, 0, 1 << 33]),
        )
        for _ in range(300)
    ]
    alike = defaultdict(list)
    for row in calls:
        alike[tuple(row[name] for name in columns)].append(row)

    rows = report_of(tables(calls))[key]
    assert len(rows) == len(alike)
    costs = [(row.get("critical_path_ns"), row["time_ns"]) for row in rows]
    assert costs == sorted(costs, reverse=True)
    for row in rows:
        members = alike[tuple(row[name] for name in columns)]
        ranks = len({member["rank"] for member in members})
        assert row["ranks"] == ranks
        assert row["calls"] == pytest.approx(len(members) / ranks, abs=0.01)
        size = sum(max(member["in_bytes"], member["out_bytes"] or 0) for member in members)
        assert row["bytes"] == pytest.approx(size / ranks, abs=1)
        time = sum(member["done_ns"] - member["start_ns"] for member in members)
        assert row["time_ns"] == pytest.approx(time / ranks, abs=1)


@pytest.mark.parametrize(
    ("spans", "inside", "outside"),
    [
        ([], 0, 100),
        ([(110, 150)], 40, 60),
        ([(110, 120), (150, 180)], 40, 60),
        ([(110, 160), (120, 180)], 70, 30),
        ([(190, 500)], 310, 90),
        ([(300, 500)], 200, 100),
        ([(110, 120), (130, None)], None, None),
    ],
)
def test_a_redistributions_time_is_split_into_inside_and_outside_its_calls(spans, inside, outside):
    calls = [call(rank, *span, redistribution_id=0) for span in spans for rank in (0, 1)]
    run = tables(
        [*calls, call(0, 0, 1000), call(1, 0, 1000, redistribution_id=5)],
        [redistribution(rank, 100, 200) for rank in (0, 1)],
    )
    (row,) = report_of(run)["redistributions"]
    assert (row["inside_ns"], row["outside_ns"]) == (inside, outside)
    assert row["time_ns"] == (None if inside is None else inside + outside)
    assert (row["count"], row["calls"], row["bytes"]) == (1, len(spans), 64 * len(spans))


def test_layers_that_differ_by_number_share_a_row():
    names = ["layers.10.mlp", "layers.2.mlp", "layers.2.norm1", "layers.2.norm2"]
    calls = [call(0, 0, 10 - n, module=name, redistribution_id=n) for n, name in enumerate(names)]
    causes = [redistribution(0, 0, 10 - n, module=name, shape=[n]) for n, name in enumerate(names)]
    report = report_of(tables(calls, causes))
    for key in ("call_sites", "redistributions"):
        assert [row["modules"] for row in report[key]] == [names[1::-1], [names[2]], [names[3]]]
    assert [row["shape"] for row in report["redistributions"]] == [None, [2], [3]]
    assert "layers.2.mlp (+1 alike)" in text_of(tables(calls, causes))


def test_unknown_times_are_null_and_bounds_are_marked():
    run = tables([call(0, 0, None, "recv"), call(0, 0, 2500, "send", done_exact=False)])
    send, recv = report_of(run)["by_op"]
    assert (send["time_exact"], recv["time_ns"], recv["blocked_ns"]) == (False, None, None)
    text = text_of(run)
    assert line_with(text, "send on").endswith("1 64 B <2.50 us 2.50 us")
    assert line_with(text, "recv on").endswith("1 64 B - -")
    assert "1 call pending" in text


def test_the_terminal_and_json_give_the_same_numbers(cli, job):
    report = json.loads(cli("report", job, "--json")[1])
    assert (report["ranks"], report["steps"], report["all_ranks"]["calls"]) == (2, 3, 6)
    (row,) = report["redistributions"]
    figures = [row[key] for key in ("calls", "bytes", "time_ns", "inside_ns", "outside_ns")]
    assert figures == [3, 12_000, 6_900_000, 6_000_000, 900_000]

    status, text, errors = cli("report", job, "--all")
    assert (status, errors) == (0, "")
    assert "All ranks together: 6 calls, 24.0 kB" in text
    assert line_with(text, "3 x").endswith("[R] on tp 3 12.0 kB 1.00 ms 6.90 ms 6.00 ms 900 us")
    assert "3 12.0 kB 6.00 ms 6.00 ms" in line_with(text, "all_gather on group 0")
    assert text.endswith(f"commtrace view {job}\n")


def test_the_fake_backend_gets_no_times(cli, tmp_path):
    job = write_job(tmp_path, backend="fake")
    assert "_ns" not in cli("report", job, "--json")[1].replace(str(job), "")
    text = cli("report", job)[1]
    assert "12.0 kB" in text and "Times are left out" in text
    assert not {"ms", "us", "time", "blocked"} & set(text.split())


def test_long_and_hostile_text_stays_text_within_100_columns(cli, tmp_path):
    module = AWKWARD + "\x9b\u202e" + "模型.very_long_name" * 20
    folder = tmp_path / ("it's a long\n\x1b[1mname " * 9)
    job = write_job(folder, module=module, source="/deep" * 60 + "/[red]train.py:7", state="open")
    text = cli("report", job, "--all")[1]
    assert max(map(cell_len, text.splitlines())) <= 100
    assert text.replace("\n", "").isprintable()
    assert r"[boldred]x[/]\x1b[2J" in "".join(text.split())
    assert "/[red]train.py:7" in text and "Note: Tracing never closed" in text
    assert json.loads(cli("report", job, "--json")[1])["call_sites"][0]["modules"] == [module]

    pasted = text[text.rindex("  commtrace diagnose") :].replace("commtrace diagnose", "printf %s")
    assert subprocess.run(["bash", "-c", pasted], capture_output=True).stdout == os.fsencode(job)


def test_an_ascii_terminal_gets_escapes_and_no_error():
    output = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    render(report_of(tables([call(0, 0, 1, module="模型")])), terminal.console(output))
    output.flush()
    assert rb"\u6a21\u578b" in output.buffer.getvalue()


def test_rows_that_are_left_out_are_counted():
    text = text_of(tables([call(0, 0, n, group=str(n), source=f"a.py:{n}") for n in range(1, 31)]))
    assert "... and 26 more" in text and "... and 20 more" in text
    assert "a.py:30" in text and "a.py:20" not in text


def test_a_run_without_calls_says_so_and_shows_its_notes():
    text = text_of(tables([], notes=["Rank 3 is missing."]))
    assert "0 calls" in text and "Note: Rank 3 is missing." in text


def test_the_jobs_exception_is_shown(cli, tmp_path):
    text = cli("report", write_job(tmp_path, state="raised", message="ValueError: no"))[1]
    assert "The job raised on ranks 0-1: ValueError: no" in text


@pytest.mark.parametrize(
    ("number", "shown"), [(0, "0 B"), (999, "999 B"), (9_996, "10.0 kB"), (999_600, "1.00 MB"), (None, "-")]
)
def test_sizes_have_three_digits(number, shown):
    assert terminal.size(number) == shown
