"""`report --html`, in headless Chromium with no network."""

import json
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, select
from commtrace.report import terminal
from commtrace.report.document import summarise
from commtrace.report.html.page import write_page
from commtrace.report.html.step_charts import step_charts
from commtrace.report.sections import ReportedRun
from tests.export.runs import AWKWARD, call, redistribution, tables, write_job
from tests.support.simulated_jobs import Fault, Job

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
    with browser.new_context(offline=True, viewport={"width": 1300, "height": 900}) as context:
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
        """chart => Object.fromEntries(chart._fullData.filter(trace => trace.visible).map(trace => [
            trace.name,
            trace.z ? trace.z.map(row => [...row]) : [...(trace.orientation == "h" ? trace.x : trace.y)]]))"""
    )


def column(page, section, heading):
    headings = page.locator(f"#{section} th").all_text_contents()
    return page.locator(f"#{section} td:nth-child({headings.index(heading) + 1})").all_text_contents()


def test_the_charts_show_the_runs_numbers(browser, cli, job, tmp_path):
    status, output, _ = cli("report", job, "--json", "--html", tmp_path / "a.html")
    assert status == 0 and json.loads(output)["ranks"] == 2
    with opened(browser, tmp_path / "a.html") as page:
        assert page.locator(".verdict").inner_text().startswith("10% of the 10.0 ms step is exposed comm")
        assert page.locator("h2").all_text_contents()[:2] == ["Step time: 10.0 ms", "Ranks by steps"]
        bars = {"computation": 0.008, "exposed transfer": 0.001, "waiting for others": 0.001}
        assert plotted(page, "steps") == {name: pytest.approx([time] * 3) for name, time in bars.items()}
        assert plotted(page, "heat_map") == {"computation": [pytest.approx([t] * 3) for t in (0.007, 0.009)]}
        page.locator("#ranks").get_by_text("waiting for others").click(force=True)
        page.wait_for_function("() => !document.querySelector('[data-chart=heat_map]').data[0].visible")
        assert plotted(page, "heat_map") == {"waiting for others": [pytest.approx([0.002] * 3), [0] * 3]}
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


def test_problems_lead_and_users_text_stays_text(browser, tmp_path):
    label = '<b>&amp;</b><a href="#">$x$ %{y}</a></script>'
    calls = [call(0, 1, 9, module=label, mesh_dim=label, source=MARKUP, _code=MARKUP, redistribution_id=0)]
    run = tables(calls, [redistribution(0, 0, 10, module=MARKUP, mesh=MARKUP)], notes=[MARKUP])
    finding = {"kind": "repeated", "calls": 90, "calls_saved": 60, "bytes_saved": 7680, "time_saved_ns": None}
    finding |= {"rank": 0, "step_share": 0.12}
    finding |= dict.fromkeys(["source", "message", "fix"], MARKUP)
    slowdown = {
        "kind": "slow_rank",
        "ranks": [3],
        "lost_ns": 300_000_000,
        "steps": [2, 3, 4],
        "step_ranges": [[2, 4]],
        "message": MARKUP,
        "source": MARKUP,
    }
    problem = {"kind": "never_issued", "ranks": [1], "message": f"{label}\n{label}"}
    path = write(run, tmp_path / "a.html", findings=[finding], slowdowns=[slowdown], problems=[problem])
    shown = terminal.printable(MARKUP)
    with opened(browser, path) as page:
        assert page.title() == "commtrace: runs/a"
        assert page.locator("h2").first.inner_text() == "Problems"
        assert page.locator("#problems h3").inner_text() == "Never issued: rank 1 at fault"
        assert page.locator("#problems article").locator("p, li").all_text_contents() == [label, label]
        assert page.locator("#findings").inner_text().count(shown) == 3
        assert "90 calls; the fix could save 60 calls, 7.68 kB (12% of a step)" in page.inner_text(
            "#findings"
        )
        assert page.locator("#slowdowns").inner_text().count(shown) == 2
        assert "Slow rank: rank 3" in page.inner_text(
            "#slowdowns"
        ) and "300 ms lost in steps 2-4." in page.inner_text("#slowdowns")
        assert page.locator(".note").first.text_content() == shown
        assert column(page, "redistributions", "module") == [shown + "forward"]
        assert page.locator("#modules .ytick, #modules .legendtext").all_text_contents() == [label, label]
        assert page.locator("img, b, text a").count() == 0


def test_long_paths_break_between_their_parts_and_leave_the_times_in_sight(browser, tmp_path):
    source = "/site-packages/framework/experiments/mixture_of_experts/expert_parallel.py:1234"
    module = "model.language_model.layers.12.block_sparse_moe.shared_experts.gate_up_projection"
    about = {"source": source, "module": module, "cause_detail": "gradient reduction"}
    code = "hidden_states=self.post_attention_layernorm(residual_hidden_states);" + "x" * 300
    calls = [
        call(
            0,
            10**8,
            10**9,
            "reduce_scatter",
            _code=code,
            mesh_dim="dp_shard_cp",
            redistribution_id=0,
            **about,
        )
    ]
    causes = [
        redistribution(0, 0, 10**9, kind="implicit", aten_op="aten._foreach_addcdiv_.ScalarList", **about)
    ]
    run = tables([*calls, call(1, 0, 10)], causes, notes=["Set `drop_last`."])
    broken_words = """() => [...document.querySelectorAll("td")].flatMap(cell => [...cell.childNodes])
        .filter(node => node.nodeType == Node.TEXT_NODE && !/[ -]/.test(node.data))
        .filter(node => {
            const range = new Range();
            range.selectNode(node);
            return range.getClientRects().length > 1;
        })
        .map(node => node.data)"""
    with opened(browser, write(run, tmp_path / "a.html")) as page:
        hidden = page.locator("html, .scroll").evaluate_all(
            "all => all.map(e => e.scrollWidth - e.clientWidth)"
        )
        assert set(hidden) == {0} and page.evaluate(broken_words) == []
        assert "mixture_of_experts/<wbr>expert_parallel.py:1234" in page.inner_html("#call-sites")
        assert page.locator(".note code").inner_text() == "drop_last" and "`" not in page.inner_text("body")


def test_a_hang_leads_with_its_picture(browser, tmp_path):
    calls = [call(rank, 0, 10, seq=0) for rank in range(3)] + [call(rank, 20, None, seq=1) for rank in (0, 2)]
    with opened(browser, write(tables(calls, end=10**11), tmp_path / "a.html")) as page:
        assert page.inner_text(".verdict").endswith("with rank 1 at fault.")
        assert "rank 1" in page.locator("#waits svg").text_content()


def charts_of(job, ranks=None, steps=None):
    whole = join_ranks(job.tables())
    return step_charts(ReportedRun(select(whole, ranks, steps), whole))


def test_one_slow_rank_stands_out_among_many_and_warm_up_sets_no_scale(monkeypatch):
    monkeypatch.setattr("commtrace.report.html.step_charts.MOST_ROWS", 4)
    monkeypatch.setattr("commtrace.report.html.step_charts._MOST_COLUMNS", 8)
    job = Job(replicas=16, steps=16, layers=1, faults=(Fault.on("slow_rank", 0.2, [9], range(10, 16)),))
    charts = charts_of(job)
    cells = charts["heat_map"].data[0]
    shade = (np.array(cells.z) - cells.zmin) / (cells.zmax - cells.zmin)
    dark = [(cells.y[y], cells.x[x], cells.customdata[y][x]) for y, x in np.argwhere(shade > 0.4) if x > 0]
    assert dark == [("8-11", steps, 9) for steps in ("10-11", "12-13", "14-15")]
    first, *steady = job.step_ns()
    assert max(steady) < charts["steps"].layout.yaxis.range[1] * 1e9 < 1.5 * max(steady) < first


def test_the_heat_map_shows_only_the_selection():
    cells = charts_of(Job(), Numbers.parse("0,3"), Numbers.parse("2,7-8"))["heat_map"].data[0]
    assert (cells.y, cells.x) == (("0", "3"), ("2", "7", "8"))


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
