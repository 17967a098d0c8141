"""Small models, and ways to read what a rank recorded."""

import inspect
from collections import Counter

import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 8


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        hidden = F.gelu(self.up(x))  # calls up
        return self.down(hidden)  # calls down


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([MLP(), MLP()])
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)  # calls a layer
        return self.head(x)


def world_mesh(name):
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=(name,))


def sequence_parallel(model, mesh):
    plan = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel(output_layouts=Shard(0))}
    for layer in model.modules():
        if isinstance(layer, MLP):
            parallelize_module(layer, mesh, plan)
    return model


def line(owner, comment):
    """The `source` of the one line of a function or class that ends in that comment."""
    lines, first = inspect.getsourcelines(owner)
    (offset,) = [offset for offset, text in enumerate(lines) if text.rstrip().endswith(f"# {comment}")]
    return f"{inspect.getsourcefile(owner)}:{first + offset}"


def rows_of(run):
    """The collectives as dictionaries, each with its redistribution's columns."""
    moves = run.redistributions.select(
        "rank", "src", "dst", "kind", "aten_op", "shape", redistribution_id="id"
    )
    return run.collectives.join(
        moves, on=["rank", "redistribution_id"], how="left", maintain_order="left"
    ).to_dicts()


def tally(rows, *columns, **wanted):
    """Counts the values of `columns` among the rows that have the `wanted` ones."""
    chosen = [row for row in rows if all(row[name] == value for name, value in wanted.items())]
    return Counter(tuple(row[name] for name in columns) if columns[1:] else row[columns[0]] for row in chosen)
