import sys

import pytest

from tests.support.ranks import Pool


def _pool(world_size):
    pool = Pool(world_size)
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def two_ranks():
    yield from _pool(2)


@pytest.fixture(scope="session")
def four_ranks():
    yield from _pool(4)


@pytest.fixture
def fake_world():
    """This process as rank 0 of 8 on the fake backend."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
    # DTensor's caches take the next world's meshes for this one's, whose groups are gone.
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
