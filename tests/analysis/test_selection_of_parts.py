"""Selecting from a stored run gives the rows, notes and errors of selecting from a whole read."""

import polars as pl
import pytest

from commtrace import CommtraceError
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, Period, select, without_margin
from commtrace.analysis.selection import Selection
from commtrace.tables.reader import open_run
from tests.support.journal_writer import T0, JournalWriter
from tests.support.random_journals import RandomJob, assert_same_rows

FEATURES = ["tags", "replays", "redistributions", "far_peers", "steps_in_parts"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    job = RandomJob(folder, 5, FEATURES).run(150)
    job.journals[1].drop_oldest(3)
    job.close()
    return open_run(folder), join_ranks(open_run(folder).read())


def from_whole(whole, ranks, steps, first, last):
    period = None if first is None and last is None else Period.of(whole, first, last)
    return select(whole, ranks and Numbers.parse(ranks), steps and Numbers.parse(steps), period)


def selection(stored, ranks, steps, first, last):
    return Selection.of(stored, ranks and Numbers.parse(ranks), steps and Numbers.parse(steps), first, last)


@pytest.mark.parametrize(
    "options",
    [
        (None, "0-12,140-,999999999999", None, None),
        ("1,3,9", "60-62", None, None),
        (None, None, 0.2, 0.21),
        ("2", None, None, 0.5),
        (None, "20-140", 0.1, None),
    ],
)
def test_the_rows_and_notes_are_those_of_the_whole(run, options):
    stored, whole = run
    expected, chosen = from_whole(whole, *options), selection(stored, *options)
    at_once = chosen.narrow(join_ranks(stored.read(chosen.part)))
    assert at_once.notes == expected.notes
    assert_same_rows([at_once], expected)
    parts = stored.parts(3000, chosen.part)
    assert_same_rows([without_margin(chosen.narrow(join_ranks(stored.read(p)))) for p in parts], expected)


@pytest.mark.parametrize(
    "options",
    [("7", None, None, None), (None, "500-", None, None), (None, None, 99, None), (None, None, None, 1e-9)],
)
def test_what_matches_nothing_is_refused_in_the_same_words(run, options):
    stored, whole = run
    with pytest.raises(CommtraceError) as expected:
        from_whole(whole, *options)
    with pytest.raises(CommtraceError) as found:
        selection(stored, *options)
    assert str(found.value) == str(expected.value)


def test_a_period_follows_clocks_that_drift_and_a_device_that_lags(tmp_path):
    second, numbers = 10**9, pl.int_range(20_000, eager=True).to_numpy()
    for rank, (skew, rate) in enumerate([(0, 1), (3600 * second, 1 + 400e-6)]):
        start = T0 + second + (numbers * 10**7 * rate).astype(int)
        where = {"clock": f"boot{rank}", "unix_start_ns": 10**18 + skew, "job": "one"}
        with JournalWriter(tmp_path, rank, 2, **where) as journal:
            site = journal.site("all_reduce", group=journal.group("0", [0, 1], backend_seq=0))
            times = {"issue_ns": start - second // 2, "start_ns": start, "done_ns": start + 50_000}
            journal.collectives(site=site, in_numel=4, **times)
    stored = open_run(tmp_path)
    chosen = Selection.of(stored, None, None, 150.005, 160.005)
    part = stored.read(chosen.part)
    assert part.collectives.height < 10_000
    calls = without_margin(chosen.narrow(join_ranks(part))).collectives
    assert calls["id"].to_list() == list(range(14_901, 15_901)) * 2
