"""The journals that `run` and `exec` leave, where a launcher was killed before it could take its own away."""

import pytest

from commtrace.tables.reader import read
from tests.tables.test_runs import runs, write


def write_children(folder, run, ranks, start=2, end=8, command="c"):
    for rank in ranks:
        write(folder, run, rank, 2, start, end, command=command, launcher=command, job="node:1")


@pytest.mark.parametrize(("rank", "world_size"), [(-1, -1), (0, 1), (0, 2)])
def test_a_root_that_only_starts_the_ranks_is_left_out(tmp_path, rank, world_size):
    write(tmp_path, "root", rank, world_size, 0, 9, command="c", is_root=True, state="open")
    write_children(tmp_path, "a", [0, 1])
    assert runs(tmp_path) == ["a0 a1"]


def test_a_root_that_is_a_rank_joins_its_own_children_and_no_others(tmp_path):
    for run, start, other in [("a", 0, 2.1), ("b", 0.1, 2)]:
        write(tmp_path, run, 0, 2, start, 8, command=run, is_root=True)
        write_children(tmp_path, run, [1], start=other, command=run)
    assert runs(tmp_path) == ["a0 a1", "b0 b1"]


def test_a_trace_by_an_earlier_process_with_the_same_pid_is_kept(tmp_path):
    write(tmp_path, "earlier", 0, 1, 0, 3, pid=7)
    write(tmp_path, "whole", 0, 1, 10, 20, pid=7, command="c")
    write(tmp_path, "part", 0, 1, 12, 14, born=9, pid=7)
    assert runs(tmp_path) == ["earlier0", "whole0"]


def test_ranks_without_calls_get_a_note(tmp_path):
    write_children(tmp_path, "a", [0, 1])
    (note,) = read(tmp_path).notes
    assert note.startswith("No calls were recorded: the job made no collective")
