"""A part of a run has the rows of a whole read, and joins to the same matches, ids and costs."""

import os
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import without_margin
from commtrace.tables import schema
from commtrace.tables.part import Part
from commtrace.tables.reader import open_run, read
from tests.support.journal_writer import T0, JournalWriter
from tests.support.random_journals import RandomJob, assert_same_rows, comparable
from tests.support.ranks import ROOT

SMALL = (
    "step_summaries",
    "dropped_totals",
    "groups",
    "group_starts",
    "group_creations",
    "stall_frames",
    "stall_samples",
    "missing_gradients",
)


def asked(stored, part):
    return without_margin(join_ranks(stored.read(part)))


def random_run(folder, seed, features=None):
    job = RandomJob(folder, seed, features).run(70)
    if seed % 3 == 2:
        for journal in job.journals:
            journal.drop_oldest(job.draw.randrange(6))
    job.close()
    return job, open_run(folder), join_ranks(read(folder))


@pytest.mark.parametrize("seed", range(6))
def test_the_parts_of_a_run_add_up_to_the_whole(tmp_path, seed):
    _, stored, whole = random_run(tmp_path, seed)
    size = whole.collectives.height // 4
    pieces = [asked(stored, part) for part in stored.parts(size)]
    assert 4 <= len(pieces) <= 12
    assert max(piece.collectives.height for piece in pieces) < 1.5 * size
    assert_same_rows(pieces, whole)
    assert {note for piece in pieces for note in piece.notes} <= set(whole.notes)


@pytest.mark.parametrize("seed", range(6))
def test_a_wide_jobs_parts_have_smaller_margins_and_still_add_up(tmp_path, monkeypatch, seed):
    _, stored, whole = random_run(tmp_path, seed, {"tags", "far_peers", "redistributions", "splits"})
    parts = stored.parts(whole.collectives.height // 20)
    usual = sum(stored.read(part).collectives.height for part in parts)
    monkeypatch.setattr("commtrace.tables.journal.parts._MARGIN_CALLS", 0)
    monkeypatch.setattr("commtrace.tables.journal.parts._FEWEST_MARGIN_CALLS_A_RANK", 1)
    assert sum(stored.read(part).collectives.height for part in parts) < usual
    assert_same_rows([asked(stored, part) for part in parts], whole)


@pytest.mark.parametrize("seed", range(100, 109))
def test_some_steps_and_ranks_are_those_of_the_whole(tmp_path, seed):
    job, stored, whole = random_run(tmp_path, seed)
    firsts = [job.draw.randrange(70) for _ in range(job.draw.randrange(1, 3))]
    steps = {step for first in firsts for step in range(first, first + 3)}
    ranks = job.draw.sample(job.ranks, job.draw.choice([1, 2, 4]))
    part = Part(tuple((first, first + 2) for first in firsts), tuple((rank, rank) for rank in ranks))
    piece = asked(stored, part)
    assert piece.part == part
    assert_same_rows(
        [piece], whole, lambda _, rows: rows.filter(pl.col("step").is_in(steps), pl.col("rank").is_in(ranks))
    )
    assert piece.ranks["_closing_step"].equals(whole.ranks["_closing_step"])


@pytest.mark.parametrize("name", ["v1", "v2", "cuda-v2"])
def test_the_stored_journals_can_be_read_in_parts(name):
    stored = open_run(ROOT / "tests/journals" / name)
    whole = join_ranks(stored.read())
    pieces = [asked(stored, part) for part in stored.parts(whole.collectives.height // 3)]
    assert len(pieces) >= 2
    assert_same_rows(pieces, whole)
    for table in SMALL:
        assert_frame_equal(getattr(pieces[-1], table), getattr(whole, table))


def test_the_ending_has_old_unfinished_calls_with_their_peers_and_each_groups_last(tmp_path):
    job = RandomJob(tmp_path, 1, ["late_errors", "abandoned", "far_peers", "replays"]).run(60)
    job.features.clear()
    job.run(60).close()
    stored, whole = open_run(tmp_path), join_ranks(read(tmp_path))
    ending = join_ranks(stored.read(stored.ending(300)))
    is_unfinished = (pl.col("status") != "done") | pl.col("_abandoned")
    unfinished = whole.collectives.filter(is_unfinished)
    assert 0 < unfinished["step"].max() < 60
    assert_frame_equal(
        comparable(ending.collectives.filter(is_unfinished, ~pl.col("_margin"))), comparable(unfinished)
    )
    lasts = [
        t.collectives.group_by("rank", "group").agg(pl.max("id")).sort("rank", "id") for t in (ending, whole)
    ]
    assert_frame_equal(*lasts)
    assert ending.collectives.height < whole.collectives.height / 4


def long_journals(folder, steps, calls_a_step=10):
    numbers = np.arange(steps * calls_a_step)
    for rank in range(2):
        with JournalWriter(folder, rank, 2, chunk_size=4096) as journal:
            site = journal.site("all_reduce", group=journal.group("0", [0, 1], backend_seq=0))
            journal.collectives(site=site, issue_ns=T0 + 1 + 10 * numbers, step=numbers // calls_a_step)
            for step in range(steps):
                journal.step(step, T0 + 10 * calls_a_step * step, T0 + 10 * calls_a_step * (step + 1))


def test_the_bytes_read_for_some_steps_do_not_grow_with_the_run(tmp_path, monkeypatch):
    sizes, pread = [], os.pread

    def counting(descriptor, size, offset):
        sizes[-1] += size
        return pread(descriptor, size, offset)

    for steps in (1000, 10_000):
        long_journals(tmp_path / str(steps), steps)
        stored = open_run(tmp_path / str(steps))
        assert stored.outline.collectives.is_empty()
        sizes.append(0)
        with monkeypatch.context() as patches:
            patches.setattr(os, "pread", counting)
            tables = stored.read(Part(steps=((500, 509),)))
        assert tables.collectives["step"].unique().to_list() == list(range(499, 511))
        assert tables.steps["step"].to_list() == list(range(499, 511)) * 2
        unread = tables.ranks.select("_calls_before", "_calls_after", "_last_step").row(0)
        assert unread == (4990, 10 * steps - 5110, steps - 1)
        assert stored.extents.row(0)[1:4] == (10 * steps, 0, steps - 1)
        assert stored.calls_in(Part(steps=((500, 599),), ranks=((1, 1),))) == pytest.approx(1000, abs=20)
    assert sizes[1] < 1.2 * sizes[0] < 400_000  # each record is copied twice


def test_a_whole_read_is_not_marked_as_a_part(tmp_path):
    long_journals(tmp_path, 5)
    stored = open_run(tmp_path)
    assert stored.parts(100) == [Part()]
    assert stored.ending(100) == Part()
    assert stored.read().part is None
    assert stored.read().collectives.schema == schema.COLLECTIVES
    some = stored.read(Part(steps=((1, 1),)), columns=["op"])
    assert some.collectives.columns == ["rank", "id", "op", "_message", "_margin"]


@pytest.mark.parametrize("offset", [0, 32, 32 + 88, 2000])
def test_damage_costs_a_part_what_it_costs_the_whole(tmp_path, offset):
    """The blow hits a chunk's header, the time or the step that the index has for it, or a later record."""
    long_journals(tmp_path, 100)
    with next(tmp_path.glob("rank1*")).open("r+b") as file:
        file.seek(12 * 4096 + offset)
        file.write(b"\xff" * (8 if offset < 2000 else 200))
    stored, whole = open_run(tmp_path), join_ranks(read(tmp_path))
    pieces = [asked(stored, part) for part in stored.parts(300)]
    assert_same_rows(pieces, whole)
    assert whole.ranks["lost_collectives"][1] > 0
    assert any(piece.notes == whole.notes for piece in pieces)


def test_a_journal_that_is_cut_or_removed_after_it_was_opened_is_noted(tmp_path):
    long_journals(tmp_path, 100)
    stored, paths = open_run(tmp_path), sorted(tmp_path.iterdir())
    part = replace(stored.parts(500)[1], ranks=((0, 1),))
    stored.read(part)
    os.truncate(paths[0], 3 * 4096)
    paths[1].unlink()
    tables = stored.read(part)
    assert tables.skipped_journals == 1
    assert any("(rank 0) is truncated: it lost" in note for note in tables.notes)
