import logging

import pytest
import torch

from commtrace.debug import DebugMode, dispatch_log, dispatch_logging
from tests.support.ranks import launch


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "commtrace.dispatch")
    return caplog


def test_each_dtensor_operator_is_entered_and_left(x, y, log):
    with dispatch_logging():
        torch.mm(x, y)
        torch.ones(2).neg()
    x + x
    assert log.messages == [
        "dispatch enter: op=aten.mm.default rank=0 args=2 kwargs=0 "
        "tensors=(dt: f32[8, 8][S(0)] mesh=[8], dt: f32[8, 32][S(0)] mesh=[8])",
        "dispatch exit: op=aten.mm.default rank=0 collectives=1 bytes=128->1024 "
        "result=dt: f32[8, 32][S(0)] mesh=[8]",
    ]
    assert {(record.name, record.levelname, record.rank) for record in log.records} == {
        ("commtrace.dispatch", "DEBUG", 0)
    }
    assert (log.records[1].in_bytes, log.records[1].out_bytes) == (128, 1024)


def test_lists_keywords_and_plain_tensors_are_described(x, log):
    scale = torch.tensor(2.0)
    with dispatch_logging():
        torch.cat(x.split(4, dim=1), dim=1)
        torch.add(x, scale, alpha=3)
    assert log.messages[1].endswith("collectives=0 bytes=0->0 result=list(len=2)")
    assert log.messages[2].count("dt: f32[8, 4][S(0)] mesh=[8]") == 2
    assert log.messages[4].endswith("args=2 kwargs=1 tensors=(dt: f32[8, 8][S(0)] mesh=[8], t: f32[])")


def test_an_exception_is_logged_and_raised(y, log):
    with pytest.raises(RuntimeError), dispatch_logging():
        torch.mm(y, y)
    assert log.messages[-1].startswith("dispatch exit: op=aten.mm.default rank=0 collectives=0 ")
    assert " raised=RuntimeError: " in log.messages[-1] and "\n" not in log.messages[-1]


def test_nothing_is_formatted_while_the_level_is_off(x, log, monkeypatch):
    formatted = []
    monkeypatch.setattr(dispatch_log, "format_tensor", lambda tensor: formatted.append(1) or "")
    with dispatch_logging():
        with log.at_level(logging.INFO, "commtrace.dispatch"):
            x + x
        assert not formatted and not log.records
        x + x
    assert formatted and len(log.records) == 2


def test_backward_is_logged_beside_a_debug_mode_in_either_order(x, log):
    x.requires_grad_()
    for outer, inner in ((dispatch_logging, DebugMode), (DebugMode, dispatch_logging)):
        log.clear()
        with outer(), inner():
            x.tanh().sum().backward()
        assert log.text.count("op=aten.tanh_backward.default") == 2


def test_nested_blocks_log_an_operator_once(x, log):
    with dispatch_logging():
        with dispatch_logging():
            x + x
        x + x
    assert len(log.records) == 4


def test_a_record_factory_may_set_its_own_rank(x, log, monkeypatch):
    class Ranked(logging.LogRecord):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.rank = 0

    monkeypatch.setattr(logging, "_logRecordFactory", Ranked)
    with dispatch_logging():
        x + x
    assert [record.rank for record in log.records] == [0, 0]


def test_the_command_shows_the_records_of_a_script_with_no_logging_set_up(tmp_path):
    script = tmp_path / "job.py"
    script.write_text("""
import torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
x = DTensor.from_local(torch.ones(2, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
torch.mm(x, x)
dist.barrier()
dist.destroy_process_group()
""")
    outputs = launch(2, "-m", "commtrace", "run", "--log-dispatch", "-o", tmp_path / "run", script)
    for rank, output in enumerate(outputs):
        assert output.count(f"dispatch enter: op=aten.mm.default rank={rank} ") == 1
        assert f"dispatch exit: op=aten.mm.default rank={rank} collectives=1 bytes=32->64 " in output
