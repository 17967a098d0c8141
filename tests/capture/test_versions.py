import pytest
import torch
import torch.distributed as dist

import commtrace
from commtrace.capture.compat.versions import warn_once_if_newer


@pytest.mark.parametrize(
    ("version", "warnings"), [("2.16.1+cu130", 0), ("2.17.0.dev20270101+cpu", 1), ("3.0.0a0+git1234", 1)]
)
def test_a_newer_torch_gets_one_warning_and_is_traced(fake_world, monkeypatch, capsys, version, warnings):
    monkeypatch.setattr(torch, "__version__", version)
    warn_once_if_newer.cache_clear()
    for _ in range(2):
        with commtrace.trace() as tracer:
            dist.all_reduce(torch.ones(2))
        assert len(tracer.run.collectives) == 1
    assert capsys.readouterr().err.count(version) == warnings
