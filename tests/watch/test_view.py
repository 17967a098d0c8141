"""The live view fits any terminal, and shows first what is wrong."""

import io

import pytest
from rich.cells import cell_len
from rich.console import Console

from commtrace.watch.events import Event
from commtrace.watch.snapshot import RankSnapshot, Snapshot, StepTime, Trouble
from commtrace.watch.view import draw, event_line

MS = 10**6
HOSTILE = "[red]\x1b[2J界\r"


def snapshot(size, troubles):
    def rank(number):
        work = 90 * MS if number == size // 2 else 50 * MS
        step = StepTime(100 * MS, work, 5 * MS, 95 * MS - work)
        return RankSnapshot(number, f"node{number // 8}{HOSTILE}", "running", 0, False, 0, 12_345, step)

    message = f"It never arrived. {HOSTILE}\n" + "A long line of detail. " * 30
    found = tuple(Trouble("problem", "never_arrived", (size - 1 - n,), message) for n in range(troubles))
    step = StepTime(100 * MS, 50 * MS, 5 * MS, 45 * MS)
    return Snapshot("running", 1, 2, size, tuple(map(rank, range(size))), found, (), step, (100 * MS,) * 300)


def lines_of(snapshot, width, height):
    console = Console(file=io.StringIO(), width=width, height=height)
    console.print(draw(snapshot, f"runs/{HOSTILE}", console), no_wrap=True, crop=False)
    return console.file.getvalue().split("\n")[:-1]


@pytest.mark.parametrize(("width", "height"), [(1, 1), (20, 6), (40, 12), (80, 24), (200, 60)])
@pytest.mark.parametrize(("size", "troubles"), [(0, 0), (2, 1), (1024, 0), (1024, 40)])
def test_it_fits_and_obeys_none_of_the_jobs_text(width, height, size, troubles):
    lines = lines_of(snapshot(size, troubles), width, height)
    assert len(lines) <= max(height - 1, 1)
    assert max(map(cell_len, lines)) <= width
    assert all(line.isprintable() for line in lines)


def test_of_many_ranks_it_shows_the_one_at_fault_and_the_busiest_and_counts_the_rest():
    lines = lines_of(snapshot(1024, 1), 100, 24)
    assert "Problem: never_arrived on rank 1023" in lines
    assert "Step time 100 ms  computing 50%, exposed 5.0%, waiting 45%" in lines
    rows = lines[next(n for n, line in enumerate(lines) if line.startswith("rank ")) + 1 : -1]
    assert [row.split()[0] for row in rows[:2]] == ["1023", "512"]
    assert lines[-1].startswith(f"... and {1024 - len(rows):,} running, computing 50.0 ms")


def test_an_event_is_one_line():
    (trouble,) = snapshot(2, 1).troubles
    line = event_line(Event("began", trouble, trouble.message)).plain
    assert line.isprintable() and " began never_arrived on rank 1: It never arrived. [red]" in line
