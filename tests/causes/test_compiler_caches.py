"""Inductor's and AOTAutograd's caches know nothing of source lines, and hit all the same."""

import contextlib
import re

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import FxGraphCachePickler
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import commtrace
from tests.causes.support import line, rows_of, tally, world_mesh


@pytest.fixture(autouse=True)
def meshes_have_steady_keys(monkeypatch):
    """torch 2.13 pickles a whole mesh into a key, which then seldom repeats, traced or not."""

    def by_text(pickler, mesh):
        return str, (repr(mesh.real_obj),)

    monkeypatch.setattr(FxGraphCachePickler, "_reduce_fake_script_object", by_text, raising=False)


def gather(y):
    return y.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])  # gathers


class First(nn.Module):
    def forward(self, x, y):
        return x.redistribute(placements=[Replicate()]), gather(y)  # both


class Second(nn.Module):
    """The same graph, from other lines."""

    def forward(self, x, y):
        return (
            x.redistribute(placements=[Replicate()]),  # one
            gather(y),  # other
        )


class Holder(nn.Module):
    def __init__(self, name, inner):
        super().__init__()
        self.name = name
        self.add_module(name, inner)

    def forward(self, x, y):
        return getattr(self, self.name)(x, y)  # calls it


def compile_in_turn(tag, aot_cache, turns):
    mesh, results = world_mesh("tp"), []
    for inner, traced in turns:
        torch._dynamo.reset()
        counters.clear()
        model = Holder(inner.__name__.lower(), inner())
        x = DTensor.from_local(torch.ones(4), mesh, [Partial()])
        y = DTensor.from_local(torch.ones(6), mesh, [Shard(0)]).requires_grad_()

        def train(model=model, x=x, y=y):
            torch.compile(model, fullgraph=True)(x, y)[1].sum().backward()

        with (
            torch.compiler.config.patch(cache_key_tag=tag),
            torch._functorch.config.patch(enable_autograd_cache=aot_cache),
            commtrace.trace() if traced else contextlib.nullcontext() as tracer,
        ):
            _, code = run_and_get_code(train)
        hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
        code = [re.sub(r"# AOT ID: .*", "", text) for text in code]
        results.append((rows_of(tracer.run) if traced else None, hits, code))
    return results


def explained(rows):
    """With the lines inside the holder's call."""
    columns, holder = ("phase", "in_numel", "module", "src", "dst"), line(Holder, "calls it")
    return {(*map(row.get, columns), *row["stack"][: row["stack"].index(holder)]) for row in rows}


@pytest.mark.parametrize("aot_cache", [True, False])
def test_a_warm_cache_gives_the_lines_and_modules_of_the_code_that_is_running(
    fake_world, cache_tag, aot_cache
):
    turns = [(First, True), (Second, True), (First, False)]
    (cold, no_hits, _), (warm, hits, _), (_, untraced_hits, _) = compile_in_turn(cache_tag, aot_cache, turns)
    assert no_hits == (0, 0)
    # Earlier releases keep redistributions out of AOTAutograd's cache.
    assert hits == untraced_hits == (int(aot_cache and torch.__version__ >= "2.12"), 2)
    both, one, other = line(First, "both"), line(Second, "one"), line(Second, "other")
    gathers = line(gather, "gathers")
    for rows, module, lines in ((cold, "first", (both, both)), (warm, "second", (one, other))):
        assert explained(rows) == {
            ("forward", 4, module, "[P]", "[R]", lines[0]),
            ("forward", 6, module, "[S(0)]", "[R]", gathers, lines[1]),
            ("backward", 48, module, "[P]", "[S(0)]", gathers, lines[1]),
        }


def test_tracing_changes_neither_the_generated_code_nor_the_cache_keys(fake_world, cache_tag):
    ((_, _, traced_code),) = compile_in_turn(f"{cache_tag} apart", True, [(First, True)])
    (_, _, code), (rows, hits, _) = compile_in_turn(cache_tag, True, [(First, False), (First, True)])
    assert len(code) == 2 and traced_code == code
    assert hits[1] == 2
    assert tally(rows, "cause", "cause_detail", "src") == {("compiled", "not labelled", None): 3}
