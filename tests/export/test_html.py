"""`report --html`, in headless Chromium with no network."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.report import terminal
from commtrace.report.document import summarise
from commtrace.report.html.page import write_page
from commtrace.report.sections import ReportedRun
from tests.export.runs import AWKWARD, call, redistribution, tables, write_job

MARKUP = AWKWARD + '<!--<script><img src=x onerror="document.title=1"><a href="#">$x$ %{y}</a>'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium, on the path or in $CHROMIUM")
    offline = [
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[*offline, "--disable-gpu"])


@contextmanager
def opened(browser, path):
    """The page once its charts are drawn. It must ask for nothing else, and raise no error."""
    troubles = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: troubles.append(error.message))
        page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
        page.on("request", lambda request: troubles.append(request.url[:200]))
        page.goto(path.as_uri(), timeout=120_000)
        for chart in page.locator("[data-chart]").all():
            chart.locator(".xtick").first.wait_for(state="attached")
        yield page
    assert [trouble for trouble in troubles if not trouble.startswith("data:")] == [path.as_uri()]


def write(run, path, **keys):
    reported = ReportedRun(*[join_ranks(run)] * 2)
    write_page(summarise(reported) | keys, reported, "runs/a", path)
    return path


def plotted(page, chart):
    """Each trace's name and values, as Plotly holds them."""
    return page.locator(f"[data-chart={chart}]").evaluate(
        """chart => Object.fromEntries(chart._fullData.map(trace => [trace.name,
            trace.z ? trace.z.map(row => [...row]) : [...(trace.orientation == "h" ? trace.x : trace.y)]]))"""
    )


def column(page, section, heading):
    headings = page.locator(f"#{section} th").all_text_contents()
    return page.locator(f"#{section} td:nth-child({headings.index(heading) + 1})").all_text_contents()


def test_the_charts_show_the_runs_numbers(browser, cli, job, tmp_path):
    status, output, _ = cli("report", job, "--json", "--html", tmp_path / "a.html")
    assert status == 0 and json.loads(output)["ranks"] == 2
    with opened(browser, tmp_path / "a.html") as page:
        assert plotted(page, "steps") == {"exposed": [0.002] * 3, "whole step": [0.01] * 3}
        assert plotted(page, "modules") == {"tp": [12_000]}
        assert list(plotted(page, "traffic").values()) == [[[0, 6000], [6000, 0]]]
        assert column(page, "redistributions", "outside") == ["900 us"]


def test_a_table_sorts_by_value_and_keeps_unknowns_last(browser, tmp_path):
    lengths = {"m.py:9": 900, "m.py:10": 2_000_000, "m.py:11": None, "m.py:100": 30_000}
    causes = [redistribution(0, 0, length, source=source) for source, length in lengths.items()]
    with opened(browser, write(tables([], causes), tmp_path / "a.html")) as page:
        page.locator("#redistributions").get_by_role("button", name="time").click()
        assert column(page, "redistributions", "time") == ["2.00 ms", "30.0 us", "900 ns", "-"]
        page.locator("#redistributions").get_by_role("button", name="time").click()
        assert column(page, "redistributions", "time") == ["900 ns", "30.0 us", "2.00 ms", "-"]
        page.locator("#redistributions").get_by_role("button", name="source").click()
        assert column(page, "redistributions", "source") == list(lengths)


def test_findings_and_stragglers_lead_and_users_text_stays_text(browser, tmp_path):
    label = '<b>&amp;</b><a href="#">$x$ %{y}</a></script>'
    calls = [call(0, 1, 9, module=label, mesh_dim=label, source=MARKUP, _code=MARKUP, redistribution_id=0)]
    run = tables(calls, [redistribution(0, 0, 10, module=MARKUP, mesh=MARKUP)], notes=[MARKUP])
    finding = {"kind": "repeated", "calls": 90, "calls_saved": 60, "bytes_saved": 7680, "time_saved_ns": None}
    finding |= dict.fromkeys(["source", "message", "fix"], MARKUP)
    straggler = {"rank": 3, "lost_ns": 300_000_000, "steps": [2, 3, 4], "host": MARKUP, "source": MARKUP}
    path = write(run, tmp_path / "a.html", findings=[finding], stragglers=[straggler])
    shown = terminal.printable(MARKUP)
    with opened(browser, path) as page:
        assert page.title() == "commtrace: runs/a"
        assert page.locator("h2").all_text_contents()[:2] == ["Findings", "Stragglers"]
        assert page.locator("#findings").inner_text().count(shown) == 3
        assert "could save 60 of 90 calls, 7.68 kB" in page.locator("#findings").inner_text()
        assert page.locator("#stragglers td").all_text_contents()[:3] == ["rank 3", shown, "2-4"]
        assert column(page, "stragglers", "time lost") == ["300 ms"]
        assert page.locator(".note").first.text_content() == shown
        assert column(page, "redistributions", "module") == [shown]
        assert page.locator("#modules .ytick, #modules .legendtext").all_text_contents() == [label, label]
        assert page.locator("img, b, text a").count() == 0


def test_a_thousand_ranks_stay_a_small_page(browser, tmp_path):
    run = tables([call(rank, 0, 10, "all_gather", in_bytes=rank + 1, seq=0) for rank in range(1024)])
    path = write(run, tmp_path / "a.html")
    assert path.stat().st_size < 15_000_000
    with opened(browser, path) as page:
        corner = "chart => chart._fullData[0].z[1023].slice(-2).join()"
        assert page.locator("[data-chart=traffic]").evaluate(corner) == "1024,0"
        assert page.locator("*").count() < 2000


def test_the_fake_backend_gets_a_page_without_times(cli, tmp_path):
    cli("report", write_job(tmp_path / "job", backend="fake"), "--html", tmp_path / "a.html")
    body = (tmp_path / "a.html").read_text(encoding="utf-8").partition("<script")[0]
    assert "12.0 kB" in body
    assert "Time by step" not in body and " ms<" not in body


def test_an_unwritable_page_is_an_error_before_any_output(cli, job, tmp_path):
    for path in (tmp_path / "absent" / "a.html", next(job.iterdir())):
        status, output, errors = cli("report", job, "--html", path)
        assert (status, output) == (2, "") and str(path) in errors
