"""The rules about redistributions, on spmd_types' transitions."""

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
from spmd_types import I, P, R, S, V
from torch.utils.checkpoint import checkpoint

from tests.findings.support import STEPS, kinds

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")


def to(x, src, dst, group=None, **options):
    return spmd.redistribute(x, group or dist.group.WORLD, src=src, dst=dst, **options)


def gathers_twice():
    x = torch.randn(4, 8)
    return to(x, S(0), R) + to(x, S(0), R)


def gathers_and_shards():
    return to(to(torch.randn(4, 8), S(0), R), R, S(0))


def reduces_and_shards():
    return to(to(torch.randn(4, 8), P, I), I, S(1))


def recomputes():
    x = torch.randn(4, 8, requires_grad=True)
    checkpoint(lambda x: to(x, S(0), R).sin(), x, use_reentrant=False).sum().backward()


def drops_a_result():
    to(torch.randn(4, 8), P, R, async_op=True)


@pytest.mark.parametrize(
    ("job", "kind", "words"),
    [
        (gathers_twice, "repeated_redistribution", "float32[8, 8], is redistributed [S(0)] -> [R] 2 times"),
        (gathers_and_shards, "round_trip", "[S(0)] -> [R], and at once to [S(0)], where it began"),
        (reduces_and_shards, "round_trip", "[P] -> [I], and at once to [S(1)]: an all-reduce where"),
        (recomputes, "recomputed_communication", "repeats all_gather"),
        (drops_a_result, "never_waited", "float32[4, 8] is redistributed [P] -> [R]"),
    ],
)
def test_waste_is_found_on_the_callers_line(on_gloo, job, kind, words):
    (finding,) = on_gloo(job)["findings"]
    assert finding["kind"] == kind
    assert words in finding["message"]
    assert finding["source"].startswith(__file__)


def gathers_and_sums():
    x = torch.randn(4, 8)
    spmd.all_gather(x, dist.group.WORLD, dst=R)
    spmd.all_reduce(x, dist.group.WORLD, src=V, dst=R)


def exchanges_two_ways():
    x = torch.randn(8, 8)
    for dim in (0, 1):
        spmd.all_to_all(x, dist.group.WORLD, split_dim=dim)


def sums_and_reinterprets():
    total = spmd.all_reduce(torch.randn(4, 8), dist.group.WORLD, src=V, dst=R)
    spmd.reinterpret(total, dist.group.WORLD, src=R, dst=V, expert_mode=True)


def uses_two_bare_groups():
    x, first, second = torch.randn(4, 8), dist.new_group([0, 1]), dist.new_group([0, 2])
    to(to(x, S(0), R, first), R, S(0), second)
    to(x, S(0), R, second)


@pytest.mark.parametrize(
    "job", [gathers_and_sums, exchanges_two_ways, sums_and_reinterprets, uses_two_bare_groups]
)
def test_different_work_between_the_same_types_is_no_waste(on_fake, job):
    report = on_fake(job)
    assert report["all_ranks"]["redistributions"] >= 2 * STEPS
    assert kinds(report) == []
