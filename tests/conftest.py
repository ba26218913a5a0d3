from pathlib import Path

import pytest
from rank_pool import RankPool

collect_ignore = ["slurm", "frameworks"]  # left to `make test-slurm` and `make test-frameworks`


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """slow.txt names the costliest cases of tests that are otherwise quick."""
    slow = set(Path(__file__).with_name("slow.txt").read_text("utf-8").splitlines())
    for item in items:
        if item.nodeid in slow:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def ranks():
    """`ranks(4).run(function)` calls the function on four ranks, which all tests share."""
    pools = {}
    yield lambda size: pools.setdefault(size, RankPool(size))
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def device_ranks():
    """As `ranks`, on the second device type of harness/second_device.py."""

    def install():
        from harness import second_device

        second_device.install()

    def pool(size):
        pools.setdefault(size, RankPool(size)).run(install)
        return pools[size]

    pools = {}
    yield pool
    for each in pools.values():
        each.close()
