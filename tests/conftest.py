import sys

import pytest

from tests.support.ranks import ROOT, Pool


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
    if not item.get_closest_marker("gpu"):
        return
    from tests.support import gpus

    # Only the tests in that folder load the mock into their ranks.
    can_use_the_mock = item.path.is_relative_to(ROOT / "tests/gpu")
    if not gpus.are_real() and (item.get_closest_marker("real_gpu") or not can_use_the_mock):
        pytest.skip("needs a real GPU")
    if not gpus.are_real() and not gpus.are_mocked():
        pytest.skip("needs a GPU, or a CUDA 13 build of torch for the mock one")
    if not gpus.are_mocked() and item.get_closest_marker("mock_gpu"):
        pytest.skip("needs the mock GPU's logs")
