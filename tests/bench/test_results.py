import csv
import io

import polars as pl
import pytest
from rich.console import Console

from commtrace.bench import plot, table
from commtrace.bench.cases import Case
from commtrace.bench.results import RESULTS, result_row
from commtrace.tables.schema import from_rows

CASE = Case((2, 4), (10, 100), "float32", ("P", "S(0)"), ("R", "R"))
CALLS = [
    {"op": "all_gather", "size": 4, "in_bytes": 1200, "out_bytes": 4800},
    {"op": "all_reduce", "size": 2, "in_bytes": 4000, "out_bytes": 4000},
]
TIMES = [5000, 1000, 90000, 4000, 3000]
RAW_TIMES = [1600, 1500, 1700, 100, 80000]


def report_of(*rows):
    setting = {"world_size": 8, "backend": "gloo", "device": "cpu", "torch_version": "2.13.0"}
    return {**setting, "notes": ["Something was left out."], "cases": list(rows)}


def test_the_figures_follow_from_the_rounds_and_the_calls():
    row = result_row(CASE, True, CALLS, TIMES, RAW_TIMES)
    assert list(row) == list(RESULTS)
    assert (row["src"], row["dst"], row["even"], row["tensor_bytes"]) == ("[P, S(0)]", "[R, R]", False, 4000)
    assert (row["collective_bytes"], row["bytes"]) == ([4800, 4000], 8800)
    assert (row["rounds"], row["time_ns"], row["spread_ns"]) == (5, 4000, 2000)
    assert (row["raw_ns"], row["overhead_ns"], row["ratio"]) == (1600, 2400, 2.5)
    assert row["algbw_gbps"] == pytest.approx(8800 / 4000)
    assert row["busbw_gbps"] == pytest.approx((4800 * 3 / 4 + 4000 * 2 * 1 / 2) / 4000)


def test_a_case_without_collectives_is_all_overhead():
    row = result_row(CASE, True, [], TIMES, [])
    assert (row["bytes"], row["raw_ns"], row["overhead_ns"]) == (0, 0, 4000)
    assert row["ratio"] is row["algbw_gbps"] is row["busbw_gbps"] is None


def test_what_was_not_measured_is_null():
    row = result_row(CASE, True, CALLS, [4000], [])
    assert row["raw_ns"] is row["overhead_ns"] is row["ratio"] is row["spread_ns"] is None


def test_a_negative_overhead_is_kept():
    assert result_row(CASE, True, CALLS, [900], [1000])["overhead_ns"] == -100


@pytest.mark.parametrize("width", [80, 100])
def test_the_terminal_shows_every_figure_and_marks_a_wrong_result(width):
    console = Console(file=io.StringIO(), width=width)
    table.render(report_of(result_row(CASE, False, CALLS, TIMES, RAW_TIMES)), console)
    text = " ".join(console.file.getvalue().split())
    assert "Mesh 2x4, float32[10, 100], 4.00 kB, uneven shards" in text
    assert "[P, S(0)] -> [R, R] 4.00 us 2.00 us 1.60 us 2.4 us 2.50x" in text
    for part in "all_gather 4.80 kB, all_reduce 4.00 kB", "2.20", "1.90", "WRONG", "Something was left out.":
        assert part in text


def test_the_files_hold_the_table(tmp_path):
    rows = [result_row(CASE, True, CALLS, TIMES, RAW_TIMES), result_row(CASE, True, [], TIMES, [])]
    for name in "a.parquet", "a.csv":
        table.write_table(from_rows(RESULTS, rows), tmp_path / name)
    assert pl.read_parquet(tmp_path / "a.parquet").to_dicts() == rows
    first, second = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (first["src"], first["collective_bytes"], first["raw_ns"]) == ("[P, S(0)]", "[4800, 4000]", "1600")
    assert (second["collectives"], second["ratio"]) == ("[]", "")


def test_several_sizes_are_drawn_as_curves_and_one_as_a_grid():
    larger = Case((2, 4), (10, 200), "float32", CASE.src, CASE.dst)
    rows = [result_row(CASE, True, CALLS, TIMES, RAW_TIMES), result_row(larger, True, CALLS, [900], [1000])]
    time, overhead, _ = plot.draw(report_of(*rows)).subfigs[0].axes
    assert time.lines[0].get_xydata().ravel() == pytest.approx([4000, 4e-6, 8000, 9e-7])
    assert overhead.get_ylim()[0] < -1e-7
    grid = plot.draw(report_of(rows[0])).subfigs[0].axes[0]
    assert grid.images[0].get_array().item() == pytest.approx(4e-6)


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.PDF", b"%PDF")])
def test_the_name_picks_the_format_of_the_plot(tmp_path, name, start):
    plot.write_plot(report_of(result_row(CASE, True, [], TIMES, [])), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
