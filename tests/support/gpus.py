"""Real GPUs where there are any, and otherwise the mock in tests/mock_gpu."""

import os

import torch

from tests.mock_gpu import library


def are_real():
    return "MOCK_GPU_DIR" not in os.environ and torch.cuda.is_available()


def are_mocked():
    return not are_real() and (torch.version.cuda or "").startswith("13.")


def settings(folder):
    """The variables that give a job's processes their GPUs. The mock keeps its logs in `folder`."""
    return library.environment(folder) if are_mocked() else {}


def take_a_gpu(rank, world_size):
    """Ranks share GPUs where there are too few. NCCL allows that only between hosts, so each poses as one."""
    if torch.cuda.device_count() < world_size:
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(rank % torch.cuda.device_count())
