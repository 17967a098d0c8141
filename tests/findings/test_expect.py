import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard

import commtrace
from tests.findings.support import placed

pytestmark = pytest.mark.usefixtures("fake_world")


def communicate():
    """Two gathers of 1,024 and 64 bytes, the second implicit, and an all-reduce of 16."""
    placed(Shard(0)).full_tensor()
    placed(Shard(0)) @ placed(Shard(0), 1, 2)
    dist.all_reduce(torch.ones(4))


@pytest.mark.parametrize(
    "limits",
    [
        {"all_gather": 2},
        {"all_gather": 2, "all_reduce": 1, "broadcast": 0, "implicit": 1, "calls": 3, "bytes": 1104},
        {"max_all_gather": 3, "max_calls": 3, "max_bytes": 1104, "max_implicit": 1},
        {"max_bytes": 1e6, "all_reduce": None},
    ],
)
def test_a_kept_budget_passes(limits):
    with commtrace.expect(**limits) as tracer:
        communicate()
    assert tracer.run.collectives.height == 3


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"all_gather": 1}, "expected exactly 1 all_gather call, found 2:"),
        ({"all_gather": 3}, "expected exactly 3 all_gather calls, found 2:"),
        ({"barrier": 1}, "expected exactly 1 barrier call, found 0."),
        ({"max_calls": 2}, "expected at most 2 calls, found 3:"),
        ({"max_bytes": 1103}, "expected at most 1,103 bytes, found 1,104:"),
        ({"implicit": 0}, "expected exactly 0 implicit redistributions, found 1:"),
    ],
)
def test_a_broken_budget_says_what_was_expected(limits, words):
    with pytest.raises(AssertionError) as raised, commtrace.expect(**limits):
        communicate()
    assert str(raised.value).splitlines()[0] == words


def test_the_offending_calls_are_listed_with_their_causes():
    with pytest.raises(AssertionError) as raised, commtrace.expect(implicit=0, all_reduce=0, all_gather=2):
        communicate()
    line = communicate.__code__.co_firstlineno
    _, implicit, implicit_place, _, direct, direct_place = str(raised.value).splitlines()
    cause = "implicit redistribution [S(0)] -> [R] in aten.mm.default arg 1"
    assert implicit == f"  1 x all_gather on tp, 64 B, {cause}"
    assert implicit_place.endswith(f"test_expect.py:{line + 3}")
    assert direct.startswith("  1 x all_reduce") and direct.endswith("16 B, user")
    assert direct_place.endswith(f"test_expect.py:{line + 4}")


def test_an_implicit_redistribution_that_moves_nothing_does_not_count():
    with commtrace.expect(implicit=0, calls=0) as tracer:
        placed(Shard(0), 1) * placed(Replicate(), 8)
    assert tracer.run.redistributions["kind"].to_list() == ["implicit"]


def test_it_nests_and_leaves_the_outer_trace_whole():
    with commtrace.trace() as outer:
        dist.barrier()
        with commtrace.expect(barrier=1, calls=4):
            dist.barrier()
            with commtrace.expect(calls=3):
                communicate()
        commtrace.step()
        dist.barrier()
    assert outer.run.collectives["step"].to_list() == [0] * 5 + [1]


def test_one_budget_can_be_used_again():
    budget = commtrace.expect(calls=3)
    for _ in range(2):
        with budget:
            communicate()


def test_the_bodys_own_exception_comes_through():
    with pytest.raises(KeyError), commtrace.expect(all_gather=5):
        raise KeyError


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"allgather": 1}, "did you mean all_gather?"),
        ({"max_byte": 1}, "did you mean max_bytes?"),
        ({"all_gather": -1}, "whole number"),
        ({"all_gather": 1.5}, "whole number"),
        ({"implicit": True}, "whole number"),
        ({"max_bytes": "1MB"}, "whole number"),
        ({}, "nothing to check"),
    ],
)
def test_a_budget_that_makes_no_sense_is_refused_before_the_body(limits, words):
    with pytest.raises(commtrace.CommtraceError) as raised:
        commtrace.expect(**limits)
    assert words in str(raised.value)
