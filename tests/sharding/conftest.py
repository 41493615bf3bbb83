import pytest

from rank_pool import RankPool


@pytest.fixture(scope="session")
def ranks():
    yield (pool := RankPool())
    pool.stop()
