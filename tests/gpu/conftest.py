import pytest

from tests.gpu.worlds import NcclRanks


@pytest.fixture(scope="session")
def nccl_ranks(tmp_path_factory):
    ranks = NcclRanks(2, tmp_path_factory.mktemp("nccl"))
    yield ranks
    ranks.close()
