import itertools

import pytest

from tests.findings.support import as_json, trace_steps


@pytest.fixture
def traced(tmp_path):
    """`traced(pool, step, *arguments)`: the folder of three steps, in this process if there is no pool."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def run(pool, step, *arguments):
        folder = next(folders)
        pool.run(trace_steps, folder, step, *arguments) if pool else trace_steps(folder, step, *arguments)
        return folder

    return run


@pytest.fixture
def on_gloo(two_ranks, traced, capsys):
    return lambda *job: as_json(capsys, "report", traced(two_ranks, *job))


@pytest.fixture
def on_fake(fake_world, traced, capsys):
    return lambda *job: as_json(capsys, "report", traced(None, *job))
