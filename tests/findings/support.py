"""Runs a job under the tracer, and gives its findings."""

import json

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import commtrace
from commtrace.cli import main

STEPS = 3


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))


def placed(placement, rows=4, columns=8, on=None, **options):
    """A new DTensor whose local tensor has this shape."""
    return DTensor.from_local(torch.randn(rows, columns, **options), on or mesh(), [placement])


def trace_steps(folder, step, *arguments):
    with commtrace.trace(folder):
        for _ in range(STEPS):
            step(*arguments)
            commtrace.step()


def cli(capsys, *words):
    """The exit status and the output."""
    capsys.readouterr()
    status = main(list(map(str, words)))
    output = capsys.readouterr()
    return status, output.out + output.err


def as_json(capsys, *words):
    return json.loads(cli(capsys, *words, "--json")[1])


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def calls_of(report):
    return report["all_ranks"]["calls"] // report["ranks"]


def bytes_of(report):
    return report["all_ranks"]["bytes"] // report["ranks"]
