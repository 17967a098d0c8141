import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard


@pytest.fixture
def mesh(fake_world):
    return init_device_mesh("cpu", (8,))


@pytest.fixture
def x(mesh):
    return DTensor.from_local(torch.ones(1, 8), mesh, [Shard(0)])


@pytest.fixture
def y(mesh):
    return DTensor.from_local(torch.ones(1, 32), mesh, [Shard(0)])
