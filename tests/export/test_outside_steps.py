"""The report on a real trace: set-up and the end are no steps, and a helper's callers are told apart."""

from contextlib import suppress

import torch
import torch.distributed as dist

import commtrace
from tests.causes.support import line
from tests.findings.support import as_json, cli


def average(tensor):
    dist.all_reduce(tensor)


def train(folder, fails):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with suppress(ZeroDivisionError), commtrace.trace(folder):
        dist.broadcast(model.weight.data, 0)
        for _ in range(3):
            dist.broadcast(torch.ones(1), 0)
            model(torch.ones(2)).sum().backward()
            average(model.weight.grad)  # the gradient
            average(torch.ones(5))  # the loss
            optimizer.step()
        dist.barrier()
        1 / (not fails)


def test_set_up_and_the_end_have_rows_of_their_own(two_ranks, tmp_path, capsys):
    two_ranks.run(train, tmp_path, False)
    report, run = as_json(capsys, "report", tmp_path), commtrace.load(tmp_path)
    assert [row["step"] for row in report["by_step"]] == [0, 1, 2]
    assert report["set_up"]["ranks"] == report["after_last_step"]["ranks"] == 2
    assert run.steps.filter(rank=0).select("step", "calls").rows() == [(0, 3), (1, 3), (2, 3)]
    assert run.steps["start_ns"][0] == run.collectives["done_ns"][0]
    text = cli(capsys, "report", tmp_path, "--all")[1]
    assert "set-up" in text
    assert "after the last step" in text


def test_a_job_that_failed_ends_in_a_step(two_ranks, tmp_path, capsys):
    two_ranks.run(train, tmp_path, True)
    report = as_json(capsys, "report", tmp_path)
    assert ([row["step"] for row in report["by_step"]], report["after_last_step"]) == ([0, 1, 2, 3], None)


def test_a_helper_has_a_row_for_each_caller(two_ranks, tmp_path, capsys):
    two_ranks.run(train, tmp_path, False)
    sites = as_json(capsys, "report", tmp_path)["call_sites"]
    assert {row["caller"]: row["bytes"] for row in sites if row["op"] == "all_reduce"} == {
        line(train, "the gradient"): 3 * 8,
        line(train, "the loss"): 3 * 20,
    }
    assert {row["caller"] for row in sites if row["op"] != "all_reduce"} == {None}
