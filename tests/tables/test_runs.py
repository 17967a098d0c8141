"""Telling the runs in one folder apart. Each journal's `torch` version names the run that it belongs to."""

import itertools
import os
import random
import shutil

import pytest

from commtrace import CommtraceError
from commtrace.tables.reader import read
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter

_PIDS = itertools.count(100)


def write(folder, run, rank, world_size, start, end, *, born=None, host="a", skew=0, pid=None, **process):
    """Times are true seconds. A host has its own boot, and its wall clock is `skew` ahead."""
    boot = T0 * ord(host[0])

    def unix(seconds):
        return UNIX_T0 + int((seconds + skew) * 1e9)

    return JournalWriter(
        folder,
        rank,
        world_size,
        start_ns=boot + int(start * 1e9),
        end_ns=boot + int(end * 1e9),
        unix_start_ns=unix(start),
        process_start_ns=unix(start - 1 if born is None else born),
        torch=run,
        host=host,
        clock=host,
        pid=pid or next(_PIDS),
        **process,
    ).close()


def runs(folder):
    """Such as ["a0 a1", "b0"], oldest first."""
    found = []
    for number in itertools.count():
        try:
            ranks = read(folder, run=number).ranks
        except CommtraceError as error:
            assert "--run must be" in str(error)
            return found
        found.append(" ".join(f"{run}{rank}" for run, rank in ranks.select("torch_version", "rank").rows()))


def test_a_reused_folder_gives_the_latest_run_and_says_how_to_pick_another(tmp_path):
    for run, start, size in [("a", 0, 2), ("b", 10, 3), ("c", 20, 2)]:
        for rank in range(size):
            write(tmp_path, run, rank, size, start, start + 5)
    assert runs(tmp_path) == ["a0 a1", "b0 b1 b2", "c0 c1"]
    assert read(tmp_path).notes == (
        f"This is run 2, the latest; {tmp_path} holds 2 other runs. "
        "--run N picks one, from 0 (the oldest) to 2.",
    )
    assert read(tmp_path, run=-2).world_size == 3
    with pytest.raises(CommtraceError, match="holds 3 runs, so --run must be 0 to 2, not -4"):
        read(tmp_path, run=-4)


def test_ranks_of_one_launch_that_were_told_of_different_sizes_are_one_run(tmp_path):
    for run, start, launcher in [("a", 0, "one"), ("b", 10, None)]:
        for rank, size in enumerate([2, 3]):
            write(tmp_path, run, rank, size, start + rank, start + 5, job="node:29500", launcher=launcher)
    assert runs(tmp_path) == ["a0 a1", "b0", "b1"]
    assert read(tmp_path, run=0).world_size == 3


@pytest.mark.parametrize("job", ["", "node:29500"])
def test_a_missing_rank_is_not_filled_from_another_run(tmp_path, job):
    write(tmp_path, "a", 0, 2, 0, 5, job=job, pid=7)
    write(tmp_path, "b", 1, 2, 7, 12, job=job, pid=7)
    assert runs(tmp_path) == ["a0", "b1"]
    assert "The run had 2 ranks, but there is no journal of rank 0." in read(tmp_path).notes


def test_a_relaunch_within_a_heartbeat_of_a_kill_keeps_its_own_ranks(tmp_path):
    write(tmp_path, "a", 0, 2, 0, 5, state="open")
    write(tmp_path, "b", 1, 2, 6.2, 9, born=5.2)
    write(tmp_path, "b", 0, 2, 6.2, 9, born=5.3)
    assert runs(tmp_path) == ["a0", "b0 b1"]


def test_a_rank_killed_before_its_next_heartbeat_stays_with_a_late_peer(tmp_path):
    write(tmp_path, "a", 0, 2, 0, 5, state="open")
    write(tmp_path, "a", 1, 2, 5.6, 9, born=5.5)
    assert runs(tmp_path) == ["a0 a1"]


def test_an_elastic_restart_is_its_own_run_though_launchers_count_restarts_apart(tmp_path):
    for rank, host in enumerate("aabb"):
        shared = {"host": host, "launcher": host, "job": "j", "skew": 3 * (host == "b")}
        write(tmp_path, "a", rank, 4, 0, 5, state="open", **shared)
        write(tmp_path, "b", rank, 4, 6.5, 12, attempt=int(host == "b"), **shared)
    assert runs(tmp_path) == ["a0 a1 a2 a3", "b0 b1 b2 b3"]
    assert "This run is an elastic restart: 1 attempt came before it." in read(tmp_path).notes
    assert not any("is an elastic restart" in note for note in read(tmp_path, run=0).notes)


def test_each_trace_of_the_same_processes_is_a_run_even_if_the_ranks_do_not_overlap(tmp_path):
    for ordinal, run in enumerate("abc"):
        for rank in range(2):
            start = ordinal + 1.1 * rank
            write(tmp_path, run, rank, 2, start, start + 0.2, born=-5, pid=rank + 1, ordinal=ordinal)
    assert runs(tmp_path) == ["a0 a1", "b0 b1", "c0 c1"]


@pytest.mark.parametrize("ordinal", [0, 1], ids=["sat out", "file deleted"])
def test_a_rank_that_lacks_the_first_trace_joins_the_second(tmp_path, ordinal):
    write(tmp_path, "a", 1, 2, 0, 2, born=-1, pid=2)
    write(tmp_path, "b", 1, 2, 3, 6, born=-1, pid=2, ordinal=1)
    write(tmp_path, "b", 0, 2, 1.5, 6, born=-1, pid=1, ordinal=ordinal)
    assert runs(tmp_path) == ["a1", "b0 b1"]


@pytest.mark.parametrize("key", ["job", "launcher"])
def test_two_jobs_at_once_are_kept_apart(tmp_path, key):
    for run, rank, start in [("a", 0, 0), ("b", 1, 0.1), ("b", 0, 0.2), ("a", 1, 0.3)]:
        write(tmp_path, run, rank, 2, start, 9, **{key: run})
    assert runs(tmp_path) == ["a0 a1", "b0 b1"]


def test_two_nameless_jobs_at_once_are_told_apart_by_their_ends_with_a_warning(tmp_path):
    for run, rank, start, end in [("a", 0, 0, 5), ("b", 1, 0.1, 9), ("b", 0, 0.2, 9), ("a", 1, 0.3, 5)]:
        write(tmp_path, run, rank, 2, start, end)
    assert runs(tmp_path) == ["a0 a1", "b0 b1"]
    assert any("at the same time" in note for note in read(tmp_path).notes)


def test_two_launchers_on_one_host_can_share_a_job(tmp_path):
    for rank in range(4):
        write(tmp_path, "a", rank, 4, rank, 9, job="j", launcher=str(rank // 2))
    assert runs(tmp_path) == ["a0 a1 a2 a3"]


@pytest.mark.parametrize("skew", [-30, -6, 3, 7])
def test_hosts_are_paired_even_if_their_clocks_differ_by_more_than_a_run(tmp_path, skew):
    for number, run in enumerate("abc"):
        write(tmp_path, run, 0, 2, 6 * number, 6 * number + 3)
        write(tmp_path, run, 1, 2, 6 * number, 6 * number + 3, host="b", skew=skew)
    assert runs(tmp_path) == ["a0 a1", "b0 b1", "c0 c1"]


def test_ranks_on_two_hosts_an_hour_apart_are_two_runs(tmp_path):
    write(tmp_path, "a", 0, 2, 0, 50, job="j")
    write(tmp_path, "b", 1, 2, 3600, 3700, job="j", host="b")
    assert runs(tmp_path) == ["a0", "b1"]


def test_hosts_with_a_wrong_time_zone_still_make_one_run(tmp_path):
    write(tmp_path, "a", 0, 2, 0, 50, job="j")
    write(tmp_path, "a", 1, 2, 0.5, 50, job="j", host="b", skew=3600)
    assert runs(tmp_path) == ["a0 a1"]


@pytest.mark.parametrize("seed", range(15))
def test_random_histories_on_skewed_hosts_are_recovered(tmp_path, seed):
    draw = random.Random(seed)
    skews = {host: draw.uniform(-5, 5) for host in "abc"}
    now, expected = 0, []
    for run in "pqrs":
        size, length = draw.choice([4, 6]), draw.uniform(3, 60)
        ranks = sorted(draw.sample(range(size), size - draw.randint(0, 1)))
        for rank in ranks:
            host, start = "abc"[rank // 2], now + draw.random()
            write(
                tmp_path,
                run,
                rank,
                size,
                start,
                now + length + draw.random() / 9,
                host=host,
                skew=skews[host],
            )
        expected.append(" ".join(f"{run}{rank}" for rank in ranks))
        now += length + draw.uniform(3, 20)
    assert runs(tmp_path) == expected


def test_an_idle_launcher_counts_only_when_it_is_alone(tmp_path):
    write(tmp_path, "launcher", -1, -1, 0, 9)
    assert (runs(tmp_path), read(tmp_path).world_size) == (["launcher0"], 1)
    write(tmp_path, "a", 0, 1, 2, 8)
    assert (runs(tmp_path), read(tmp_path).notes) == (["a0"], ())
    write(tmp_path, "crashed", -1, -1, 20, 21)
    assert "joined no process group" in read(tmp_path).notes[0]


def test_stray_files_and_copies_change_nothing(tmp_path):
    path = write(tmp_path, "a", 0, 1, 0, 5)
    for name in ("copy.ctj", "old.ctj.bak"):
        shutil.copy(path, tmp_path / name)
    for name in ("notes.txt", "._rank0.ctj", "run.json"):
        (tmp_path / name).write_text('{"traceEvents": []}')
    (tmp_path / "folder.ctj").mkdir()
    os.mkfifo(tmp_path / "pipe.ctj")
    assert (runs(tmp_path), read(tmp_path).notes) == (["a0"], ())
    assert runs(tmp_path / "old.ctj.bak") == ["a0"]
