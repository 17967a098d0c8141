import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

from commtrace import CommtraceError
from commtrace.debug import compare_graphs

VALUE = torch.linspace(-2, 2, 12).view(3, 4)


def compare(reference, candidate, *inputs, **options):
    return compare_graphs(
        symbolic_trace(reference), symbolic_trace(candidate), *(inputs or [VALUE]), **options
    )


def layers(reductions):
    """A stack of two-matrix layers, each followed by its entry of `reductions`."""

    def forward(value, up, down):
        for reduce in reductions:
            value = torch.tanh(reduce(torch.mm(torch.relu(torch.mm(value, up)), down)) + value)
        return value

    return forward


def unreduced(value):
    return value


def operands():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator) / 2 for shape in ((6, 4), (4, 7), (7, 4))]


def _tensor_parallel(missing, with_data_parallel):
    mesh = init_device_mesh("cpu", (2, 2)) if with_data_parallel else None
    group = mesh.get_group(1) if mesh else dist.group.WORLD
    whole = value, up, down = operands()
    value = value.chunk(2)[mesh.get_local_rank(0)] if mesh else value
    shards = [value, up.chunk(2, dim=1)[group.rank()], down.chunk(2)[group.rank()]]
    reductions = [
        unreduced if layer in missing else lambda v: funcol.all_reduce(v, "sum", group) for layer in range(3)
    ]
    reference = make_fx(layers([unreduced] * 3))(*whole)
    candidate = make_fx(layers(reductions), tracing_mode="fake")(*shards)
    found = compare_graphs(reference, candidate, whole, shards, mesh=mesh)
    return found.node, found.placements, list(found.collectives), found.error, str(found)


@pytest.mark.parametrize(
    ("missing", "node", "before"),
    [([0], "mm_1", []), ([1], "mm_3", ["all_reduce"]), ([0, 1, 2], "mm_1", [])],
)
def test_a_missing_all_reduce_is_found_among_plain_shards(two_ranks, missing, node, before):
    first, second = two_ranks.run(_tensor_parallel, missing, False)
    assert first == second
    assert first[:3] == (node, "[P]", before)
    assert first[3] > 0.1 and "an all-reduce is missing" in first[4]


def test_a_correct_twin_agrees_although_its_partial_sums_differ(two_ranks):
    assert [result[0] for result in two_ranks.run(_tensor_parallel, [], False)] == [None, None]


def test_shards_are_recognised_on_two_mesh_dimensions(four_ranks):
    assert {result[0] for result in four_ranks.run(_tensor_parallel, [], True)} == {None}
    assert {result[:2] for result in four_ranks.run(_tensor_parallel, [2], True)} == {("mm_5", "[S(0), P]")}


def claim_replicated(value):
    return DTensor.from_local(value.to_local(), value.device_mesh, [Replicate()])


torch.fx.wrap("claim_replicated")


def _on_dtensors(planted):
    mesh, whole = init_device_mesh("cpu", (2,)), operands()
    sharded = [
        distribute_tensor(t, mesh, [p]) for t, p in zip(whole, (Replicate(), Shard(1), Shard(0)), strict=True)
    ]
    second = (lambda value: claim_replicated(value)) if planted else unreduced
    found = compare(layers([unreduced] * 2), layers([unreduced, second]), whole, sharded)
    return found.node, found.placements, [tag.op for tags in found.collectives.values() for tag in tags]


def test_a_partial_dtensor_passed_off_as_replicated_is_found(two_ranks):
    assert [result[0] for result in two_ranks.run(_on_dtensors, False)] == [None, None]
    for node, placements, before in two_ranks.run(_on_dtensors, True):
        assert (node, placements) == ("add_1", "[R]") and before


def _one_bad_replica():
    mesh = init_device_mesh("cpu", (2,))
    replica = DTensor.from_local(VALUE + dist.get_rank(), mesh, [Replicate()])
    found = compare(lambda v: v.exp(), lambda v: v.exp(), VALUE, replica)
    return found.node, round(found.error, 3)


def test_every_rank_learns_of_one_ranks_bad_replica(two_ranks):
    assert two_ranks.run(_one_bad_replica) == [("v", 1)] * 2


def _alone():
    return compare(lambda v: v.exp(), lambda v: v.sin()).node if dist.get_rank() == 0 else None


def test_one_rank_may_compare_undistributed_graphs_alone(two_ranks):
    assert two_ranks.run(_alone) == ["sin", None]


def test_the_first_of_several_diverging_nodes_is_named_with_its_error():
    found = compare(lambda v: v.sin().relu().exp(), lambda v: v.sin().abs().exp())
    assert (found.node, found.reference_node, found.placements) == ("abs_1", "relu", None)
    assert found.error == pytest.approx(VALUE.sin().neg().max().item())
    assert found.errors["sin"] == 0 and found.errors["exp"] > 0


@pytest.mark.parametrize(
    "candidate",
    [
        lambda v: ((v + 5 - 5) * 2 + 1).exp(),
        lambda v: (v * 4 * 0.5 + 1).exp(),
        lambda v: (v * 2).exp() * math.e,
    ],
)
def test_a_rewrite_that_renumbers_or_replaces_nodes_agrees(candidate):
    assert compare(lambda v: (v * 2 + 1).exp(), candidate).node is None


def test_in_identical_graphs_a_difference_counts_even_if_it_is_undone():
    assert compare(lambda v: (v + 1).softmax(0), lambda v: (v + 2).softmax(0)).node == "add"


def test_graphs_from_different_tracers_are_paired():
    exported = make_fx(lambda v: (v.sin() * 3).exp())(VALUE)
    assert (
        compare_graphs(symbolic_trace(lambda v: (v.sin() * 2).exp()), exported, {"v": VALUE}, [VALUE]).node
        == "mul"
    )


def test_shapes_nans_and_tolerances():
    assert "its shape is [3], not [4]" in str(compare(lambda v: v.sum(0), lambda v: v.sum(1)))
    assert compare(lambda v: v.log(), lambda v: v.log()).node is None
    assert compare(lambda v: v.abs().log(), lambda v: v.log()).error == math.inf
    assert compare(lambda v: v * 1, lambda v: v * 1.01).node == "mul"
    assert compare(lambda v: v * 1, lambda v: v * 1.01, rtol=0.02).node is None


def test_pairs_override_the_alignment():
    graphs = lambda v: (v + 1).exp(), lambda v: (v + 2).exp()
    assert compare(*graphs, pairs={"add": None}).node == "exp"
    with pytest.raises(CommtraceError, match="did you mean 'add'"):
        compare(*graphs, pairs={"ad": "add"})


def test_both_graphs_get_the_same_inputs_and_random_numbers():
    def noisy(v):
        return v.add_(torch.rand_like(v))

    value, state = VALUE.clone(), torch.get_rng_state()
    assert compare(noisy, noisy, value).node is None
    assert torch.equal(value, VALUE) and torch.equal(state, torch.get_rng_state())


def test_different_numbers_of_outputs_are_refused():
    with pytest.raises(CommtraceError, match="returns 2 values and the reference 1"):
        compare(lambda v: v, lambda v: (v, v))


def test_the_plot_names_the_node(tmp_path):
    found = compare(lambda v: v.relu().sum(0), lambda v: v.abs().sum(1))
    found.plot(tmp_path / "plot.svg")
    assert "First divergence: abs_1" in (tmp_path / "plot.svg").read_text()
    compare(lambda v: v, lambda v: v).plot(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(CommtraceError, match="unknown format"):
        found.plot(tmp_path / "plot.txt")
