"""Custom collectives, tagged from a separate C++ extension and from Python."""

import pytest
import torch
import torch.distributed as dist

import commtrace
from tests.capture.helpers import named, next_line, profiler_events, rows
from tests.support.ranks import command

COLUMNS = (
    "op",
    "operator",
    "group",
    "seq",
    "dtype",
    "in_numel",
    "out_bytes",
    "in_splits",
    "out_splits",
    "status",
)


def test_the_macros_reach_both_the_journal_and_the_profiler(fake_world, extension):
    with commtrace.trace() as tracer, torch.profiler.profile(record_shapes=True) as profile:
        line = next_line()
        extension.tag_by_name()
        extension.tag_with_data(dist.group.WORLD, torch.ones(2), torch.ones(16))
        with pytest.raises(RuntimeError, match="planted"):
            extension.tag_and_throw()
        dist.barrier()
    assert rows(tracer, *COLUMNS, op="custom") == [
        ("custom", "ring_exchange", "my ring", 7, "bfloat16", 5 << 32, 24, [4, 8], None, "done"),
        ("custom", "fused_gather", "0", 3, "float32", 2, 64, None, [2] * 8, "done"),
        ("custom", "doomed", "0", 0, "float32", 1, 4, None, None, "failed"),
    ]
    assert rows(tracer, "source")[0] == (line,)
    assert rows(tracer, "seq", op="barrier") == [(0,)]
    ring, gather, doomed, _ = (
        event["args"] for event in named(profiler_events(profile), "record_param_comms")
    )
    assert (ring["Collective name"], ring["In msg nelems"], ring["In split size"]) == (
        "ring_exchange",
        5 << 32,
        "[4, 8]",
    )
    assert (gather["Group size"], gather["Input Dims"][0], doomed["Group size"]) == (8, [2], 8)


def test_the_macros_work_where_commtrace_is_not_loaded(extension_path):
    program = f"""
import sys, torch
from tests.capture.helpers import import_extension
with torch.profiler.profile() as profile:
    import_extension({str(extension_path)!r}).tag_by_name()
print([event.name for event in profile.events()], "commtrace._native" in sys.modules)
"""
    assert command("-c", program).stdout == "['record_param_comms'] False\n"


def test_the_cpp_class_has_its_getters(extension):
    name = 'a "name"'
    assert extension.getters() == (3, name, name, 1 << 40, 6, torch.half, [1, 2], [3], 1 << 40)


def test_the_python_class_reads_back_its_arguments():
    arguments = {"seq": 2, "group": "g", "rank": 1, "name": "swap", "in_numel": 1 << 40, "out_numel": 3}
    arguments |= {"dtype": torch.int16, "in_splits": [1 << 39] * 2, "out_splits": []}
    info = commtrace.ParamCommsDebugInfo(**arguments)
    assert {name: getattr(info, name) for name in arguments} == arguments
    assert (info.getRank(), info.getColumnName(), info.getInMessageSize()) == (1, "swap", 1 << 40)


def test_python_tags_a_block(fake_world):
    name = 'my "swap"\né'
    with commtrace.trace() as tracer, torch.profiler.profile() as profile:
        line = next_line()
        with commtrace.record_param_comms(
            seq=4, name=name, in_numel=6, out_numel=2, dtype=torch.half, in_splits=[6]
        ):
            assert rows(tracer, "status") == [("pending",)]
        with (
            pytest.raises(KeyError),
            commtrace.record_param_comms(5, "side", 0, "doomed", inputs=torch.ones(1)),
        ):
            raise KeyError
    assert rows(tracer, *COLUMNS) == [
        ("custom", name, "0", 4, "float16", 6, 4, [6], None, "done"),
        ("custom", "doomed", "side", 5, "uint8", 0, 0, None, None, "failed"),
    ]
    assert rows(tracer, "source")[0] == (line,)
    tag = named(profiler_events(profile), "record_param_comms")[0]["args"]
    assert (tag["Collective name"], tag["Group size"], tag["dtype"]) == ("my 'swap' é", 8, "Half")


@pytest.mark.parametrize(("bad", "cause"), [({"in_numel": -1}, "in_numel"), ({"dtype": "float32"}, "dtype")])
def test_a_bad_tag_is_refused(bad, cause):
    with pytest.raises(commtrace.CommtraceError, match=cause), commtrace.record_param_comms(**bad):
        pass
