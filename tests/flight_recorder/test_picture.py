"""The picture of a hang, from jobs whose waits are known."""

import io
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len

from commtrace.report import terminal
from commtrace.report.wait_picture import svg, text
from commtrace.report.wait_picture.boxes import MOST_IN_A_ROW, MOST_ROWS, Picture, short_name
from tests.flight_recorder.written import Job, absent_in_three_dimensions, examined


def printed(run):
    output = io.StringIO()
    for piece in text.render(*run):
        terminal.console(output).print(piece, soft_wrap=True)
    return output.getvalue().strip().splitlines()


def arrows(run):
    boxes = [box for row in Picture.of(*run).rows for box in row]
    return {(tuple(box.ranks), tuple(target.ranks)) for box in boxes for target in box.targets}


def test_each_box_stands_under_the_one_that_it_waits_for(tmp_path):
    job = Job(6, mesh_tp=[[0, 1, 2]]).call(range(6)).call([0, 1, 2], group="mesh_tp", line=5)
    job.call([0, 2], group="mesh_tp", done=False, line=7).call([3], ("recv", 2), done=False, line=9)
    assert printed(examined(job.write(tmp_path))) == [
        "Who waits for whom",
        "  rank 1 (at fault) in no call  last call at /job/train.py:5",
        "  <- ranks 0, 2 wait for rank 1 in all_reduce  group 1 (tp), at /job/train.py:7",
        "     <- rank 3 waits for rank 2 in recv  group 0, at /job/train.py:9",
        "  ranks 4-5 in no call  last call at /job/train.py:1",
    ]


def test_a_job_without_a_hang_has_no_picture(tmp_path):
    run = examined(Job(2).call([0, 1]).write(tmp_path))
    assert (printed(run), svg.draw(*run)) == ([], None)


def test_a_thousand_ranks_fit_a_screen(tmp_path):
    run = examined(absent_in_three_dimensions(8, 8, 16, absent=531).write(tmp_path))
    picture, lines = Picture.of(*run), printed(run)
    assert sorted(rank for row in picture.rows for box in row for rank in box.ranks) == list(range(1024))
    assert [box.ranks for box in picture.rows[0]] == [[531]]
    assert sorted(box.ranks for box in picture.rows[1]) == [
        [rank for rank in range(19, 1024, 64) if rank != 531],
        [523, 539],
        [528, 529, 530, 532, 533, 534, 535],
    ]
    assert len(lines) <= 20
    assert max(map(cell_len, lines)) <= terminal.WIDTH


def test_a_long_chain_and_many_lines_are_folded_without_losing_a_rank(tmp_path):
    job = Job(40).call(range(40))
    for rank in range(1, 40):
        job.call([rank], ("recv", 0 if rank < 20 else rank - 1), done=False, line=rank)
    run = examined(job.write(tmp_path))
    picture = Picture.of(*run)
    assert len(picture.rows) == MOST_ROWS
    assert max(map(len, picture.rows)) <= MOST_IN_A_ROW
    assert sorted(rank for row in picture.rows for box in row for rank in box.ranks) == list(range(40))
    assert "ranks 1-19 wait for rank 0 in recv  group 0, at 19 lines" in printed(run)[2]


def test_two_faults_keep_their_own_waiters(tmp_path):
    job = Job(4, pair=[[0, 1], [2, 3]]).call(range(4), group="pair").call([0, 2], group="pair", done=False)
    assert arrows(examined(job.write(tmp_path))) == {((0,), (1,)), ((2,), (3,))}


def test_a_cycle_has_arrows_both_ways(tmp_path):
    job = Job(4, a=[range(4)], b=[range(4)])
    job.call([0, 1], group="a", done=False).call([2, 3], group="b", done=False)
    assert arrows(examined(job.write(tmp_path))) == {((0, 1), (2, 3)), ((2, 3), (0, 1))}


def test_the_majority_waits_for_a_rank_that_made_another_call(tmp_path):
    job = Job(3).call([0, 1], done=False).call([2], "broadcast", done=False)
    assert arrows(examined(job.write(tmp_path))) == {((0, 1), (2,))}


def test_a_rank_without_a_dump_has_a_box(tmp_path):
    run = examined(Job(3).call([0, 1], done=False).write(tmp_path, without=[2]))
    assert printed(run)[1] == "  rank 2 (at fault) left no record"
    assert arrows(run) == {((0, 1), (2,))}


def test_the_users_text_stays_text(tmp_path):
    name = "</title><script>\x1b[2J&"
    job = Job(2, **{name: [[0, 1]]}).call([0], group=name, done=False)
    run = examined(job.write(tmp_path))
    drawing = ElementTree.fromstring(svg.draw(*run))
    assert {element.tag for element in drawing.iter()} == {"svg", "g", "title", "rect", "text", "path"}
    assert "</title><script>\\x1b[2J&" in "".join(drawing.itertext())
    assert "</title><script>\\x1b[2J&" in printed(run)[2]


@pytest.mark.parametrize(
    ("ranks", "name"),
    [([3], "rank 3"), (range(1024), "ranks 0-1023"), (range(3, 1024, 8), "128 ranks: 3, 11, 19, 27, ...")],
)
def test_many_ranks_get_a_short_name(ranks, name):
    assert short_name(ranks) == name
