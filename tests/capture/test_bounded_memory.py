"""What a job can make without end must not pile up in the tracer."""

import ctypes
import gc

import pytest
import torch
import torch.distributed as dist

import commtrace
from tests.capture.helpers import rows
from tests.sanitizers.runtimes import OWN_MEMORY, skip_if_sanitized

MB = 1 << 20


class HeapInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_bytes():
    """Allocated and not freed. Resident memory would also count what earlier tests left in the heap."""
    skip_if_sanitized(OWN_MEMORY)
    gc.collect()
    query = ctypes.CDLL(None).mallinfo2
    query.restype = HeapInfo
    counts = query().counts
    return counts[4] + counts[7]


def tag(name, group=None):
    with commtrace.record_param_comms(name=name, group=group):
        pass


def growth(action, warm_up, count):
    for number in range(warm_up):
        action(number)
    before = heap_bytes()
    for number in range(warm_up, warm_up + count):
        action(number)
    return heap_bytes() - before


@pytest.mark.parametrize("column", ["operator", "group"])
def test_ever_new_names_of_custom_collectives(fake_world, column):
    def tag_anew(number):
        tag(f"name {number}", "own") if column == "operator" else tag("same", f"name {number}")

    with commtrace.trace() as outer:
        assert growth(tag_anew, 20_000, 50_000) < 3 * MB
        with commtrace.trace() as inner:
            for number in (69_999, 70_000):
                tag_anew(number)
    assert rows(inner, column) == [("name 69999",), ("name 70000",)]
    assert outer.run.collectives[column][:69_999].to_list() == [f"name {n}" for n in range(69_999)]


def test_groups_that_are_made_and_destroyed(fake_world):
    tensor = torch.ones(1)

    def use_a_group(_):
        group = dist.new_group([0, 1])
        dist.all_reduce(tensor, group=group)
        dist.destroy_process_group(group)

    untraced = growth(use_a_group, 100, 8000)
    with commtrace.trace() as outer:
        dist.all_reduce(tensor)
        assert growth(use_a_group, 8000, 8000) < untraced + 2 * MB
        with commtrace.trace() as inner:
            dist.all_reduce(tensor)
    assert rows(inner, "group", "op") == [("0", "all_reduce")]
    assert outer.run.groups.height == 16_001
    assert rows(outer, "seq", group="0") == [(0,), (1,)]
