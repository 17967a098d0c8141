import pytest

from tests.support.ranks import Pool


@pytest.fixture(scope="session")
def nccl_ranks():
    pool = Pool(2, "nccl")
    yield pool
    pool.close()
