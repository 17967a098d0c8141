"""Frameworks change torch when they are imported, so each is used in processes of its own."""

import importlib.util

import pytest

from tests.support.ranks import Pool, free_port

SETTINGS = {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}


def needs(*packages):
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def alone(function, world_size, *arguments):
    """Each rank's result."""
    shared = {
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        **SETTINGS,
    }
    pool = Pool(world_size, settings=lambda rank: {"RANK": str(rank), "LOCAL_RANK": str(rank), **shared})
    try:
        return pool.run(function, *arguments)
    finally:
        pool.close()
