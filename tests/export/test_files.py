"""`Run`, table files, and what happens to the output when things go wrong."""

import csv
import errno
import json
import os
import stat
import threading

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import commtrace
from commtrace.api import Run
from commtrace.export import formats, table_files
from tests.export.runs import AWKWARD, call, redistribution, tables
from tests.support.ranks import command

SUFFIXES = ["pftrace", "json", "json.gz", "parquet", "csv", "jsonl"]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(table_files, "_BATCH_ROWS", 2)
    calls = [
        call(0, 1, 2, module=AWKWARD, stack=f"{AWKWARD}\0b.py:2", in_splits=[1 << 40, 0], _code="private"),
        call(0, 3, None, module="", in_splits=[]),
        call(1, 5, 6),
    ]
    return Run(tables(calls, [redistribution(0, 0, 9)]))


def test_a_run_shows_plain_tables_and_makes_each_once(run):
    assert run.collectives is run.collectives
    assert run.collectives.schema["op"] == run.groups.schema["backend"] == pl.String
    assert run.collectives["stack"][0].to_list() == [AWKWARD, "b.py:2"]
    assert not [name for name in run.collectives.columns + run.redistributions.columns if name[0] == "_"]


@pytest.mark.parametrize("table", [None, "redistributions", "groups"])
def test_parquet_and_json_lines_give_the_table_back(run, table, tmp_path):
    expected = getattr(run, table or "collectives")
    run.export(tmp_path / "a.parquet", table=table)
    run.export(tmp_path / "a.jsonl", table=table)
    assert_frame_equal(pl.read_parquet(tmp_path / "a.parquet"), expected)
    lines = (tmp_path / "a.jsonl").read_bytes().splitlines()
    assert [json.loads(line) for line in lines] == expected.to_dicts()


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_csv_keeps_text_and_holds_lists_as_json(run, tmp_path):
    run.export(tmp_path / "a.csv")
    rows = read_csv(tmp_path / "a.csv")
    assert list(rows[0]) == run.collectives.columns
    assert rows[0]["module"] == AWKWARD
    assert json.loads(rows[0]["stack"]) == [AWKWARD, "b.py:2"]
    assert [row["in_splits"] for row in rows] == [f"[{1 << 40}, 0]", "[]", ""]


def test_csv_has_a_byte_order_mark_only_when_excel_needs_one(run, tmp_path):
    run.export(tmp_path / "a.csv")
    run.export(tmp_path / "b.csv", table="groups")
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbfrank,")
    assert (tmp_path / "b.csv").read_bytes().startswith(b"group,")


def test_no_csv_cell_is_a_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "'quoted", "\uff1d1"]
    Run(tables([call(0, 1, 2, module=text, tag=-5) for text in [*texts, "a=b"]])).export(tmp_path / "a.csv")
    rows = read_csv(tmp_path / "a.csv")
    assert [row["module"] for row in rows] == [f"'{text}" for text in texts] + ["a=b"]
    assert rows[0]["tag"] == "-5"


def test_an_empty_table_keeps_its_columns(tmp_path):
    run = Run(tables([]))
    run.export(tmp_path / "a.csv")
    run.export(tmp_path / "a.parquet")
    assert pl.read_csv(tmp_path / "a.csv").columns == run.collectives.columns
    assert_frame_equal(pl.read_parquet(tmp_path / "a.parquet"), run.collectives)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("absent/a.json", [], "its folder does not exist"),
        ("folder.csv", [], "Is a directory"),
        ("a.txt", [], "unknown format"),
        ("a.pftrace", ["--table", "groups"], "a timeline holds every table"),
        ("a" * 300 + ".csv", [], "too long"),
    ],
)
def test_an_unwritable_output_is_one_line_and_status_2(cli, job, tmp_path, name, options, cause):
    (tmp_path / "folder.csv").mkdir()
    status, _, errors = cli("export", job, "-o", tmp_path / name, *options)
    assert (status, errors.count("\n")) == (2, 1)
    assert str(tmp_path / name) in errors and cause in errors
    assert sorted(os.listdir(tmp_path)) == ["folder.csv", "job"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_write_that_fails_midway_leaves_the_earlier_file(run, suffix, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / f"a.{suffix}"
    path.write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(commtrace.CommtraceError, match=os.strerror(errno.EFBIG)):
            run.export(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "earlier"
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("link", [os.symlink, os.link, os.rename])
def test_a_journal_is_never_overwritten_under_any_name(run, job, tmp_path, link):
    journal = next(job.iterdir())
    contents = journal.read_bytes()
    link(journal, tmp_path / "a.json")
    with pytest.raises(commtrace.CommtraceError, match="it is a journal"):
        run.export(tmp_path / "a.json")
    assert (tmp_path / "a.json").read_bytes() == contents


def test_the_file_that_a_run_came_from_is_never_overwritten(tmp_path):
    (tmp_path / "trace.json").write_text("{}")
    source = tables([call(0, 1, 2)])
    source.ranks.replace_column(
        source.ranks.get_column_index("path"),
        pl.Series("path", [str(tmp_path / "trace.json")], pl.Categorical),
    )
    with pytest.raises(commtrace.CommtraceError, match="the run was read from it"):
        formats.export(source, tmp_path / "trace.json")


def test_replacing_a_file_keeps_its_permissions_and_links(run, tmp_path):
    (tmp_path / "real.csv").touch(mode=0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    run.export(tmp_path / "link.csv")
    assert (tmp_path / "link.csv").is_symlink()
    assert stat.S_IMODE((tmp_path / "real.csv").stat().st_mode) == 0o600
    assert len(read_csv(tmp_path / "real.csv")) == 3


def test_a_pipe_is_written_to_and_not_replaced(run, tmp_path):
    os.mkfifo(tmp_path / "a.csv")
    writer = threading.Thread(target=run.export, args=[tmp_path / "a.csv"], daemon=True)
    writer.start()
    assert len(read_csv(tmp_path / "a.csv")) == 3
    writer.join()
    assert (tmp_path / "a.csv").is_fifo()


@pytest.mark.parametrize(("size", "cause"), [(4096 + 65536 + 100, "truncated"), (30, "skipped")])
def test_load_warns_when_records_were_lost(job, size, cause):
    os.truncate(sorted(job.iterdir())[1], size)
    with pytest.warns(UserWarning, match=cause):
        run = commtrace.load(job)
    assert any(cause in note for note in run.notes)


@pytest.mark.filterwarnings("error")
def test_load_is_silent_on_whole_journals(job):
    assert commtrace.load(job).collectives.height == 6


def test_reading_and_writing_need_no_torch(job, tmp_path):
    script = """if True:
        import sys
        sys.modules["torch"] = None
        from commtrace.cli import main
        sys.exit(main(["report", sys.argv[1]]) or main(["export", sys.argv[1], "-o", sys.argv[2]]))
    """
    result = command("-c", script, job, tmp_path / "a.pftrace")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "a.pftrace").stat().st_size > 0
