"""Parts and a cursor on what the native tracer writes, beside a whole read of a second, unlimited trace."""

import threading
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import commtrace
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import without_margin
from commtrace.tables.journal.cursor import Cursor
from commtrace.tables.reader import open_run, read
from tests.support.random_journals import assert_same_rows, comparable

STEPS = 300


def _train(folder):
    import torch
    import torch.distributed as dist

    rank, block = dist.get_rank(), torch.ones(4)
    with commtrace.trace(Path(folder, "all")), commtrace.trace(Path(folder, "small"), max_size="128KiB"):
        late = dist.all_reduce(block.clone(), async_op=True)
        for step in range(STEPS):
            dist.all_to_all_single(torch.ones(2 + 4 * rank), block, [1 + 2 * rank] * 2, [1, 3])
            move, tags = (dist.irecv, (0, 1 + step % 2)) if rank else (dist.isend, (1 + step % 2, 0))
            for work in [move(block.clone(), 1 - rank, tag=tag) for tag in tags]:
                work.wait()
            late.wait()
            late = dist.all_reduce(block.clone(), async_op=True)
            commtrace.step()
        late.wait()


@pytest.fixture(scope="module")
def followed(two_ranks, tmp_path_factory):
    """The folder, and by trace a cursor that followed the job and all its news."""
    folder = tmp_path_factory.mktemp("job")
    cursors = {name: (Cursor(folder / name, seconds=3600), []) for name in ("all", "small")}
    job = threading.Thread(target=two_ranks.run, args=(_train, str(folder)))
    job.start()
    is_over = False
    while not is_over:
        job.join(0.05)
        is_over = not job.is_alive()
        for cursor, news in cursors.values():
            cursor.poll()
            is_over &= not cursor.behind
            news += [tables.collectives for tables in [cursor.news()] if tables]
    return folder, cursors


def latest(news):
    return pl.concat(map(comparable, news)).unique(["rank", "id"], keep="last").sort("rank", "id")


def test_the_last_news_of_each_call_is_its_row_in_the_end(followed):
    folder, cursors = followed
    cursor, news = cursors["all"]
    whole = read(folder / "all")
    assert whole.collectives.height == 2 * (4 * STEPS + 1)
    # One rank's journal is seen first, and its clock's anchor then serves both.
    times = [name for name in whole.collectives.columns if name.endswith("_ns") and name != "blocked_ns"]
    relative = pl.col(times) - pl.col("issue_ns").first()
    assert_frame_equal(
        *(rows.with_columns(relative) for rows in (latest(news), comparable(whole.collectives)))
    )
    assert cursor.run == 1
    for name in ("match_id", "transfer_ns"):
        assert join_ranks(cursor.window()).collectives[name].equals(join_ranks(whole).collectives[name])


def test_a_cursor_misses_only_what_it_counts_while_chunks_are_reused(followed):
    folder, cursors = followed
    cursor, news = cursors["small"]
    seen, ranks = latest(news), cursor.window().ranks
    assert read(folder / "small").ranks["dropped_collectives"].min() > 0
    assert ranks["lost_collectives"].sum() == 0
    assert seen.height + ranks["dropped_collectives"].sum() == 2 * (4 * STEPS + 1)
    names = ["rank", "id", "op", "seq", "tag", "step"]
    truth = comparable(read(folder / "all").collectives).join(seen, ["rank", "id"], "semi")
    assert_frame_equal(seen.select(names), truth.select(names).sort("rank", "id"))


@pytest.mark.parametrize("name", ["all", "small"])
def test_the_parts_add_up_to_the_whole(followed, name):
    stored = open_run(followed[0] / name)
    whole = join_ranks(stored.read())
    pieces = [without_margin(join_ranks(stored.read(part))) for part in stored.parts(300)]
    assert len(pieces) > 2
    assert_same_rows(pieces, whole)
    order = ["rank", "op", "source", "peer"]
    assert_frame_equal(pieces[1].dropped_totals.sort(order), whole.dropped_totals.sort(order))
    assert_frame_equal(pieces[1].step_summaries, whole.step_summaries)
