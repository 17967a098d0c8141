"""Faults whose dumps only real hardware or a larger job would give."""

import os
import pickle

import pytest

from commtrace.tables.reader import read
from tests.flight_recorder.written import START_NS, Job, absent_in_three_dimensions, examined, verdict

GLOO = {"profiling_name": "gloo:all_reduce", "state": "scheduled", "time_discovered_completed_ns": None}

every_form = pytest.mark.parametrize("form", [{}, {"keep": 3}, {"only_unfinished": True}], ids=str)


def warmed_up(size, **groups):
    job = Job(size, **groups)
    for _ in range(4):
        job.call(range(size))
    return job


@every_form
@pytest.mark.parametrize("absent", [0, 11, 23])
def test_only_the_absent_rank_is_blamed(tmp_path, form, absent):
    job = absent_in_three_dimensions(2, 4, 3, absent)
    assert {rank for _, ranks in verdict(job.write(tmp_path, **form)) for rank in ranks} == {absent}


@every_form
def test_a_rank_that_never_saw_the_end_of_a_call_that_its_peers_finished_is_stuck(tmp_path, form):
    job = warmed_up(3).call([0, 2]).call([1], done=False)
    assert verdict(job.write(tmp_path, **form)) == [("stuck", [1])]
    assert verdict(job.call(range(3), done=False).write(tmp_path, **form)) == [("stuck", [1])]


@every_form
def test_a_root_that_has_left_a_broadcast_is_not_absent(tmp_path, form):
    job = warmed_up(3).call([0], "broadcast").call([1], "broadcast", done=False)
    assert verdict(job.write(tmp_path, **form)) == [("never_arrived", [2])]


@every_form
def test_sends_that_are_queued_along_a_pipeline_lead_to_its_start(tmp_path, form):
    job = warmed_up(4)
    for stage in (1, 2, 3):
        job.call([stage], ("recv", stage - 1), done=False)
        job.call([stage] * (stage < 3), ("send", stage + 1), done=False)
    assert verdict(job.write(tmp_path, **form)) == [("unmatched_recv", [0])]


@every_form
def test_those_that_wait_for_a_rank_without_a_dump_are_not_blamed(tmp_path, form):
    job = warmed_up(3, pair=[[1, 2]]).call([1], group="pair", done=False).call([0], ("recv", 1), done=False)
    assert verdict(job.write(tmp_path, without=[2], **form)) == [("missing", [2])]


@every_form
def test_a_call_that_all_entered_and_none_finished_blames_them_all(tmp_path, form):
    job = warmed_up(3).call(range(3), done=False).call(range(3), done=False)
    assert verdict(job.write(tmp_path, **form)) == [("stuck", [0, 1, 2])]


@every_form
def test_sizes_that_differ(tmp_path, form):
    job = warmed_up(3).call([0, 2], done=False).call([1], done=False, size=5)
    assert verdict(job.write(tmp_path, **form)) == [("size_mismatch", [1])]


def test_a_rank_that_came_after_gloo_had_timed_out_is_blamed(tmp_path):
    job = Job(3).call(range(3), **GLOO).call(range(3), **GLOO)
    job.entries[1][-1]["time_created_ns"] += 601 * 10**9
    assert verdict(job.write(tmp_path)) == [("never_arrived", [1])]


@pytest.mark.parametrize(("seconds", "found"), [(5, []), (602, [("missing", [1])]), (86_400, [])])
def test_gloo_dumps_that_were_written_at_the_timeout_blame_the_rank_without_one(tmp_path, seconds, found):
    for file in Job(3).call([0, 2], **GLOO).write(tmp_path, without=[1]).iterdir():
        os.utime(file, ns=(START_NS + seconds * 10**9,) * 2)
    assert verdict(tmp_path) == found


def test_a_gloo_call_with_an_end_did_not_time_out(tmp_path):
    ended = GLOO | {"state": "completed", "time_discovered_completed_ns": START_NS + 999}
    for file in Job(3).call([0, 2], **ended).write(tmp_path, without=[1]).iterdir():
        os.utime(file, ns=(START_NS + 602 * 10**9,) * 2)
    assert set(read(tmp_path).collectives["status"]) == {"done"}
    assert verdict(tmp_path) == []


def test_a_rank_whose_last_gloo_call_was_not_yet_retired_is_absent_from_the_next(tmp_path):
    job = Job(3).call([0, 2], **GLOO).call([1], done=False, **GLOO)
    assert verdict(job.write(tmp_path)) == []
    assert verdict(job.call([0, 2], done=False, **GLOO).write(tmp_path)) == [("never_arrived", [1])]


def test_a_batch_has_the_state_of_the_entry_that_closes_it(tmp_path):
    job = Job(2)
    for number, done in ((1, True), (2, False)):
        for op in ("send", "recv"):
            job.call([0], (op, 1), done=False, p2p_seq_id=number)
        closing = {"collective_seq_id": 0, "p2p_seq_id": number, "input_sizes": [], "output_sizes": []}
        job.call([0], "coalesced", done=done, **closing)
    for form in ({}, {"only_unfinished": True}):
        calls = read(job.write(tmp_path, **form)).collectives
        assert calls["op"].to_list() == ["send", "recv"] * 2
        assert calls["status"].to_list() == ["done", "done", "pending", "pending"]


def test_a_lone_message_that_may_have_been_a_finished_batch_has_no_status(tmp_path):
    job = Job(2).call([0], ("send", 1), done=False).call([0], ("recv", 1)).call([0], ("recv", 1), done=False)
    tables = read(job.write(tmp_path, only_unfinished=True))
    assert tables.collectives["status"].to_list() == [None, "pending"]
    assert "The dumps do not show whether 1 message ended." in tables.notes


def written_after(job, folder, milliseconds):
    """Each rank's file gets a time so long after its last call. Calls are a millisecond apart."""
    job.write(folder)
    for rank, entries in job.entries.items():
        time = entries[-1]["time_created_ns"] + int(milliseconds * 10**6)
        os.utime(folder / f"trace_{rank}", ns=(time, time))
    return folder


@pytest.mark.parametrize("backend", [{}, GLOO], ids=["nccl", "gloo"])
def test_dumps_that_ranks_wrote_at_different_moments_of_a_busy_job_are_no_hang(tmp_path, backend):
    job = Job(3).call(range(3), **backend).call([0, 2], **backend).call([1], done=False, **backend)
    job.call([0, 2], **backend).call([0, 2], **backend).call([0], done=False, **backend)
    assert verdict(written_after(job, tmp_path, 300)) == []
    assert any("still making calls" in note for note in read(tmp_path).notes)
    assert verdict(written_after(job, tmp_path, 6000))[0][1] == [1]


@pytest.mark.parametrize(
    ("history", "milliseconds", "is_hung"), [(300, 1.5, False), (300, 50, True), (9, 1.5, True)]
)
def test_a_wait_within_the_pace_that_a_job_has_long_kept_is_no_hang(tmp_path, history, milliseconds, is_hung):
    job = Job(3)
    for _ in range(history):
        job.call(range(3))
    job.call([0, 2], done=False)
    assert verdict(written_after(job, tmp_path, milliseconds)) == [("never_arrived", [1])] * is_hung


def test_sizes_that_differ_are_a_problem_in_a_busy_job_too(tmp_path):
    job = warmed_up(3).call([0, 2]).call([1], size=5).call([0]).call([0])
    assert verdict(written_after(job, tmp_path, 1)) == [("size_mismatch", [1])]


def test_gloos_nameless_group_says_how_many_ranks_there_are_and_not_which(tmp_path):
    job = Job(4, pair=[[1, 2]]).call([1, 2], group="pair", **GLOO).call([0, 1, 2], done=False, **GLOO)
    for rank, latest in ((0, [0, 1, 2, 3]), (1, [0, 1]), (2, [0, 1])):
        config = {"": {"name": "", "desc": "", "ranks": str(latest)}}
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(job.dump(rank) | {"pg_config": config}, 2))
    assert examined(tmp_path)[0].groups["ranks"].to_list() == [[0, 1, 2, 3], [1, 2]]
    assert verdict(tmp_path) == [("missing", [3])]
