"""Projections that each reduce the gradient of one input."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from tests.findings.support import STEPS, bytes_of, calls_of, kinds, mesh

WIDTH = 16


class Block(nn.Module):
    """Each letter of a region is a column-parallel projection, and a row-parallel one ends the region."""

    def __init__(self, *regions):
        super().__init__()
        self.regions = regions
        plan = {name: ColwiseParallel() for region in regions for name in region}
        plan |= {f"out_{region}": RowwiseParallel() for region in regions}
        for name in plan:
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False))
        parallelize_module(self, mesh(), plan, src_data_rank=None)

    def forward(self, x, fixed=False):
        for region in self.regions:
            x = DTensor.from_local(x, mesh(), [Replicate()]) if fixed else x
            x = getattr(self, f"out_{region}")(sum(getattr(self, name)(x) for name in region))
        return x


def activations():
    return torch.ones(2, 4, WIDTH, requires_grad=True)


def attends(fixed):
    model = nn.Sequential(Block("qkv"), Block("qkv"))
    for block in model if fixed else ():
        once = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
        parallelize_module(block, mesh(), once)
    for _ in range(2):
        model(activations()).sum().backward()


def has_two_regions(fixed):
    Block("qkv", "gu")(activations(), fixed).sum().backward()


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


class Column(nn.Module):
    def forward(self, x, copies):
        return (Copy.apply(x) if copies else x) * 2


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = Column(), Column()

    def forward(self, x, fixed):
        x = Copy.apply(x) if fixed else x
        y = self.gate(x, not fixed) * self.up(x, not fixed)
        dist.all_reduce(y.detach().clone())
        return y


def reduces_by_hand(fixed):
    ByHand()(activations(), fixed).sum().backward()


@pytest.mark.parametrize(
    ("job", "saved", "words"),
    [
        (attends, 8, "PrepareModuleInput"),
        (has_two_regions, 3, "from_local"),
        (reduces_by_hand, 1, "backward"),
    ],
)
def test_one_reduction_for_each_input_saves_what_was_promised(job, saved, words, on_fake):
    before, after = on_fake(job, False), on_fake(job, True)
    (finding,) = before["findings"]
    assert (finding["kind"], finding["certain"]) == ("sibling_reductions", False) and words in finding["fix"]
    assert finding["calls_saved"] == calls_of(before) - calls_of(after) == saved * STEPS
    assert finding["bytes_saved"] == bytes_of(before) - bytes_of(after)
    assert after["findings"] == []


def chains_projections():
    Block("a", "b", "c")(activations()).sum().backward()


class Weighted(nn.Module):
    def __init__(self, placement, *shape):
        super().__init__()
        self.weight = nn.Parameter(DTensor.from_local(torch.ones(shape), mesh(), [placement]))

    def forward(self, x):
        return (
            x * self.weight.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()]).sum()
        )


def reduces_the_gradients_of_weights(*weight):
    model = nn.Sequential(Weighted(*weight), Weighted(*weight), Block("a"))
    model(activations()).sum().backward()


@pytest.mark.parametrize(
    "job",
    [
        (chains_projections,),
        (reduces_the_gradients_of_weights, Replicate(), WIDTH),
        (reduces_the_gradients_of_weights, Shard(0), WIDTH, WIDTH),
    ],
)
def test_reductions_of_different_tensors_are_left_alone(job, on_fake):
    report = on_fake(*job)
    assert calls_of(report) >= 4 * STEPS and kinds(report) == []
