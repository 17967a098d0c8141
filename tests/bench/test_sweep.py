import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commtrace.bench import sweep
from commtrace.bench.cases import Case
from commtrace.bench.sweep import Sweep
from commtrace.errors import CommtraceError


@pytest.mark.parametrize(
    ("world_size", "grid"), [(1, (1, 1)), (2, (1, 2)), (4, (2, 2)), (7, (1, 7)), (8, (2, 4)), (36, (6, 6))]
)
def test_the_default_meshes_are_a_line_and_the_squarest_grid(world_size, grid):
    assert {case.mesh_shape for case in Sweep().cases(world_size)} == {(world_size,), grid}


def test_the_default_sweep_varies_sizes_dtypes_and_shards():
    cases = [case for case in Sweep().cases(2) if case.src == ("S(0)",) and case.dst == ("R",)]
    assert len(cases) == 3 * 2 * 2
    assert {case.tensor_bytes for case in cases if case.even} == {4096, 128 * 1024, 2 * 1024**2}
    assert {case.dtype for case in cases if not case.even} == {"float32", "bfloat16"}


def test_a_grid_of_one_row_is_sampled_until_it_is_asked_for():
    def pairs(chosen, world_size):
        return {case.pair for case in chosen.cases(world_size) if len(case.mesh_shape) == 2}

    assert len(pairs(Sweep(), 2)) == 16
    assert "--mesh 1x2 runs every pair" in Sweep().notes(2)[0]
    for chosen, world_size in (Sweep(meshes=[(1, 2)]), 2), (Sweep(), 4):
        assert len(pairs(chosen, world_size)) == 16 * 16
        assert chosen.notes(world_size) == []


def test_a_shape_is_kept_and_each_of_its_dimensions_is_sharded():
    cases = Sweep(meshes=[(2,)], sizes=[(4, 3, 2)], dtypes=["int8"], dst=[("R",)]).cases(2)
    assert {case.shape for case in cases} == {(4, 3, 2)}
    assert {case.src[0]: case.even for case in cases} == {
        "R": True,
        "S(0)": True,
        "S(1)": False,
        "S(2)": True,
        "P": True,
    }


def test_a_dimension_that_is_sharded_twice_must_divide_by_both():
    assert Case((2, 2), (6, 6), "int8", ("S(0)", "S(1)"), ("R", "R")).even
    assert not Case((2, 2), (6, 6), "int8", ("R", "R"), ("S(0)", "S(0)")).even


def test_sizes_that_round_to_one_shape_are_measured_once():
    assert Sweep(sizes=[1, 2]).cases(4) == Sweep(sizes=[1]).cases(4)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**10), st.integers(1, 512))
def test_an_even_shape_divides_by_the_world_and_is_near_the_size(elements, world_size):
    shape = sweep.even_shape(elements, world_size)
    assert all(side > 0 and side % world_size == 0 for side in shape)
    assert 0.6 <= math.prod(shape) / max(elements, world_size**2) <= 1.4


def test_lists_and_their_items_are_read_in_every_spelling():
    items = sweep.split_list("s0, S(1),[S(0), r],[P]")
    assert list(map(sweep.parse_layout, items)) == [("S(0)",), ("S(1)",), ("S(0)", "R"), ("P",)]
    assert list(map(sweep.parse_size, ["12", "1.5kB", "2MiB", "3x4"])) == [12, 1500, 2 * 1024**2, (3, 4)]
    assert sweep.parse_dtype("torch.bfloat16") == "bfloat16"


def test_a_choice_that_leaves_no_case_is_refused():
    with pytest.raises(CommtraceError, match="has uneven shards"):
        Sweep(src=[("P",)], dst=[("R",)], even=False).cases(2)
