"""Where ranks first part, and the branches that are no fault."""

import pytest

from tests.problems.support import STEP, call, diagnosed, is_silent, kinds, played
from tests.support.generated_runs import EPOCH, Job

GRADIENTS, LOSS, VALIDATION, EXTRA = (call(f"train.py:{line}") for line in (10, 20, 30, 40))


def epochs(batches, step=(GRADIENTS, STEP)):
    return [*step * batches, VALIDATION] * 2


def steps(count, usual, odd=None, at=3):
    return [
        entry for step in range(count) for entry in (*(usual if odd is None or step != at else odd), STEP)
    ]


@pytest.mark.parametrize("size", [3, 64])
@pytest.mark.parametrize("batches", [3, 5])
def test_uneven_data_is_traced_to_the_first_epoch_though_the_job_hangs_after_the_second(size, batches):
    diagnosis = diagnosed(played([epochs(batches if rank == 2 else 4) for rank in range(size)]))
    assert (kinds(diagnosis.problems), diagnosis.suspicions) == ([("call_site_mismatch", [2])], [])
    origin, consequence = diagnosis.problems[0].message.split("As a consequence")
    step = min(batches, 4)
    assert f"in step {step}, at call {step} of the group" in origin
    assert all(text in origin for text in ("train.py:10", "train.py:30", "Likely cause: uneven data"))
    assert "finished without" in consequence


def test_rank_with_a_batch_more_is_at_fault_and_not_those_that_finished():
    (problem,) = diagnosed(played([steps(4 + (rank == 1), [GRADIENTS]) for rank in range(4)])).problems
    assert (problem.ranks, "uneven data" in problem.message) == ([1], True)


def test_rank_that_waits_in_destroy_process_group_has_finished():
    job = played([steps(4 - (rank == 1), [GRADIENTS]) for rank in range(3)])
    job.states[1] = "open"
    frame = {"rank": 1, "time_ns": EPOCH + max(job.now), "depth": 0, "function": "destroy_process_group"}
    (problem,) = diagnosed(job, stall_frames=[frame]).problems
    assert (problem.kind, problem.ranks, "uneven data" in problem.message) == ("never_arrived", [1], True)


def test_disagreement_at_the_first_divergence_keeps_its_kind():
    scripts = [[*steps(4 + (rank == 2), [GRADIENTS]), call("train.py:30", numel=1)] for rank in range(3)]
    (problem,) = diagnosed(played(scripts)).problems
    assert (problem.kind, problem.ranks, "uneven data" in problem.message) == ("size_mismatch", [2], True)


@pytest.mark.parametrize("counts_steps", [True, False])
@pytest.mark.parametrize("usual", [[GRADIENTS], [GRADIENTS, LOSS]])
def test_call_that_one_rank_adds_is_named(usual, counts_steps):
    scripts = [steps(8, usual, [*usual, EXTRA] if rank == 0 else None) for rank in range(3)]
    scripts = [[entry for entry in script if counts_steps or entry is not STEP] for script in scripts]
    (problem,) = diagnosed(played(scripts)).problems
    assert (problem.kind, problem.ranks) == ("call_site_mismatch", [0])
    assert "only rank 0 made the all_reduce at train.py:40" in problem.message


@pytest.mark.parametrize("usual", [[LOSS], [GRADIENTS, LOSS]])
def test_skipped_call_is_named_even_where_every_call_comes_from_one_line(usual):
    (problem,) = diagnosed(
        played([steps(8, usual, usual[:-1] if r == 1 else None) for r in range(3)])
    ).problems
    assert problem.ranks == [1] and "rank 1 skipped the all_reduce at train.py:20" in problem.message


def test_call_that_one_rank_lacks_in_the_first_step_was_skipped():
    wide = call("train.py:50", numel=9)
    scripts = [steps(2, [wide, GRADIENTS, LOSS], [wide, LOSS] if r == 1 else None, at=0) for r in range(3)]
    (problem,) = diagnosed(played(scripts)).problems
    assert problem.ranks == [1] and "rank 1 skipped the all_reduce at train.py:10" in problem.message


@pytest.mark.parametrize("odd", range(4))
def test_ranks_of_other_groups_break_a_tie_between_two(odd):
    def script(rank):
        pair = call("model.py:5", group=("g0_1", "g2_3")[rank // 2])
        return steps(6, [pair, LOSS], [LOSS] if rank == odd else None)

    (problem,) = diagnosed(played(list(map(script, range(4))), [[0, 1], [2, 3]])).problems
    assert (problem.kind, problem.ranks) == ("wait_cycle", [odd])
    assert f"rank {odd} skipped the all_reduce at model.py:5" in problem.message


def test_first_divergence_is_found_in_journals_that_dropped_their_oldest_calls():
    job = played([steps(12, [GRADIENTS, LOSS], [GRADIENTS] if r == 1 else None, at=8) for r in range(3)])
    (problem,) = diagnosed(job, options={"dropped": {0: 5, 1: 2, 2: 7}}).problems
    assert problem.ranks == [1] and "in step 8, at call 17" in problem.message


@pytest.mark.parametrize("fault", ["stuck", "batch"])
def test_earlier_branch_is_not_taken_for_the_cause(fault):
    scripts = [steps(8, [GRADIENTS, LOSS], [GRADIENTS, EXTRA] if rank == 0 else None) for rank in range(3)]
    del scripts[2][-3:]
    job = played(scripts)
    job.states[2] = "open" if fault == "stuck" else "closed"
    diagnosis = diagnosed(job)
    assert kinds(diagnosis.problems) == [("never_arrived", [2])]
    assert "train.py:40" not in diagnosis.problems[0].message


def test_calls_from_different_lines_in_a_job_that_ends_well_are_one_suspicion_with_both_stacks():
    def script(rank):
        return steps(5, [LOSS, call("log.py:3", stack=f"log.py:3\0train.py:{50 + rank}\0main.py:1")])

    diagnosis = diagnosed(played(list(map(script, range(2)))))
    assert (diagnosis.problems, kinds(diagnosis.suspicions)) == ([], [("call_site_mismatch", [0, 1])])
    message = diagnosis.suspicions[0].message
    assert "train.py:50 > log.py:3" in message and "train.py:51 > log.py:3" in message
    assert "main.py" not in message


def test_fsdp_ranks_that_gather_different_layers_of_one_size_are_suspected():
    def gather(layer):
        return call("model.py:9", "all_gather", cause="fsdp", module=f"layers.{layer}")

    diagnosis = diagnosed(played([[gather(0), gather(1 + (rank == 2))] for rank in range(3)]))
    assert kinds(diagnosis.suspicions) == [("call_site_mismatch", [2])]


HARMLESS = {
    "root": lambda rank: [call(f"a.py:{1 + (rank == root)}", "broadcast", peer=root) for root in range(3)],
    "barrier": lambda rank: [call(f"a.py:{1 + (rank == 0)}", "barrier")],
    "folder": lambda rank: [call(f"/tmp/host{rank}/a.py:1")],
    "bucket": lambda rank: [call(f"a.py:{rank}", cause="ddp", cause_detail="bucket 0", module=f"m{rank}")],
    "join": lambda rank: [call(f"a.py:{rank}", cause="ddp", cause_detail="bucket 0" if rank else "join")],
    "unknown": lambda rank: [call("a.py:1" if rank else None)],
}


@pytest.mark.parametrize("habit", HARMLESS)
def test_harmless_difference_is_silent_and_is_not_blamed_for_a_later_hang(habit):
    scripts = [steps(4, [GRADIENTS, *HARMLESS[habit](rank)]) for rank in range(3)]
    assert is_silent(diagnosed(played(scripts)))
    scripts[1] += [GRADIENTS]
    (problem,) = diagnosed(played(scripts)).problems
    assert problem.ranks == [1] and "in step 4" in problem.message.split("\n")[0]


@pytest.mark.parametrize(("odd", "expected"), [(None, []), (2, [2])])
def test_pipeline_stages_may_branch_but_the_ranks_of_one_stage_may_not(odd, expected):
    job = played([[call(f"a.py:{9 if rank == odd else rank % 2}")] * 3 for rank in range(6)])
    for rank in (0, 2, 4) * 2:
        job.message(rank, rank + 1)
    assert [rank for suspicion in diagnosed(job).suspicions for rank in suspicion.ranks] == expected


def reduction(numel):
    fsdp = {"cause": "fsdp", "cause_detail": "gradient reduction", "module": "moe", "phase": "backward"}
    return call("model.py:9", "reduce_scatter", numel=numel, **fsdp)


def lacking(rank, *parameters):
    return {
        "rank": rank,
        "time_ns": EPOCH - 10**9,
        "step": 0,
        "module": "moe",
        "parameters": ["frozen", *parameters],
    }


def test_parameters_without_a_gradient_on_one_rank_are_named():
    job = played([[reduction(2 if rank == 1 else 3)] for rank in range(3)])
    rows = [lacking(0), lacking(1, "moe.experts.1.weight"), lacking(2)]
    (problem,) = diagnosed(job, missing_gradients=rows).problems
    assert (problem.kind, problem.ranks) == ("size_mismatch", [1])
    assert "On rank 1, these had no gradient: moe.experts.1.weight." in problem.message
    assert "rank 1 did not use some parameters of moe" in diagnosed(job).problems[0].message


def test_different_parameters_without_a_gradient_are_a_problem_though_the_sizes_agree():
    job = played([[reduction(2)] * 2] * 2)
    assert is_silent(diagnosed(job, missing_gradients=[lacking(0, "a"), lacking(1, "a")]))
    (problem,) = diagnosed(job, missing_gradients=[lacking(0, "a"), lacking(1, "b")]).problems
    assert (problem.kind, problem.ranks) == ("call_site_mismatch", [0, 1])
    assert "rank 0, these had no gradient: a" in problem.message


def test_calls_that_one_helper_makes_are_named_by_the_lines_that_call_it():
    train, validate = (call("util.py:4", stack=f"util.py:4\0train.py:{line}") for line in (10, 30))
    scripts = [[*[train, STEP] * (2 if rank == 1 else 4), validate] for rank in range(3)]
    (problem,) = diagnosed(played(scripts)).problems
    assert "After 2 rounds with the all_reduce at train.py:10, rank 1 left" in problem.message
    assert "stack of ranks 0, 2 from where they part: train.py:10 > util.py:4" in problem.message


def test_of_two_ranks_in_the_first_step_either_may_be_the_odd_one():
    wide = call("train.py:50", numel=9)
    (problem,) = diagnosed(played([[GRADIENTS, LOSS, wide], [LOSS, wide]])).problems
    assert "only rank 0 made the all_reduce at train.py:10, or else rank 1 skipped it" in problem.message


@pytest.mark.parametrize("odd", [0, 2, 4])
def test_call_that_a_pipeline_stage_skips_in_the_first_step_blames_no_neighbour(odd):
    job = Job(6)
    for rank in (0, 2, 4):
        job.message(rank, rank + 1)
    job.collective(source="train.py:10")
    job.rows[odd][-1]["source"] = "train.py:20"
    for rank in set(job.world) - {odd}:
        job.enter(rank, source="train.py:20")
    job.enter(odd, "send", peer=odd + 1)
    (problem,) = diagnosed(job).problems
    assert problem.ranks == [odd] and f"rank {odd} skipped the all_reduce at train.py:10" in problem.message
