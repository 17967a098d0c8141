"""What a `Run` gives a notebook."""

import json

import polars as pl

import commtrace
from commtrace.report import terminal
from tests.export.runs import write_job
from tests.export.test_html import MARKUP, browser, opened  # noqa: F401
from tests.support.generated_runs import Job
from tests.support.manual import blocks


def wasteful(**columns):
    job = Job(2)
    for _ in range(3):
        for _ in range(10):
            job.collective(**columns)
        job.step()
    job.step()
    job.collective("barrier")
    return commtrace.Run(job.tables())


def test_the_report_holds_the_json_and_prints_as_the_terminals(cli, job):
    run = commtrace.load(job)
    assert json.loads(json.dumps(run.report())) == run.report() == json.loads(cli("report", job, "--json")[1])
    assert str(run.report()) == repr(run.report()) == cli("report", job)[1].partition("\n\nNext, ")[0]
    run.report()["by_op"].clear()
    assert len(run.report()["by_op"]) == 1


def test_the_findings_are_the_reports_and_keep_their_columns_without_any(job):
    run, healthy = wasteful(), commtrace.load(job)
    assert run.findings.to_dicts() == run.report()["findings"]
    assert run.findings.select("kind", "certain", "calls_saved").rows() == [("small_collectives", False, 27)]
    assert healthy.findings.is_empty() and healthy.findings.schema == run.findings.schema


def test_every_finished_step_has_a_row_on_each_rank(job):
    steps = wasteful().steps
    assert steps.select("rank", "step").rows() == [(rank, step) for rank in range(2) for step in range(4)]
    assert steps.filter(rank=1).select("calls", "bytes").rows() == [(10, 10_240)] * 3 + [(0, 0)]
    times = commtrace.load(job).steps.filter(step=1).select("duration_ns", "exposed_ns").rows()
    assert times == [(10_000_000, 3_000_000), (10_000_000, 1_000_000)]


def test_a_run_without_calls_or_times_can_be_shown(tmp_path):
    empty, fake = commtrace.Run(Job(1).tables()), commtrace.load(write_job(tmp_path, backend="fake"))
    assert empty.steps.is_empty() and empty.findings.is_empty() and "0 calls" in empty._repr_html_()
    assert fake.steps["exposed_ns"].is_null().all() and "Slowdowns" not in fake._repr_html_()


def test_the_summary_keeps_to_its_cell_and_users_text_stays_text(browser, tmp_path):  # noqa: F811
    path = tmp_path / "notebook.html"
    summary = wasteful(source=MARKUP, _code=MARKUP)._repr_html_()
    path.write_text(f"<meta charset=utf-8><h2>Mine</h2>{summary}", encoding="utf-8")
    with opened(browser, path) as page:
        assert [title.partition(":")[0] for title in page.locator("h2").all_text_contents()] == [
            *("Mine", "Step time", "Slowdowns", "Findings", "Critical path", "Totals")
        ]
        assert page.locator("article.question").inner_text().count(terminal.printable(MARKUP)) == 2
        assert page.locator("script, img, a").count() == 0
        sizes = page.locator("h2").evaluate_all("all => all.map(each => getComputedStyle(each).fontSize)")
        assert sizes[0] == "24px" != sizes[1]


def test_the_pages_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_job(tmp_path / "runs/a")
    names = {}
    for example in blocks("notebooks", "python"):
        exec(example, names)
    assert capsys.readouterr().out.startswith("2 ranks, 3 steps")
    assert isinstance(names["safe"], pl.DataFrame) and names["slowest"].height == 3
