import pytest

from commtrace.cli import main
from tests.export.runs import write_job


@pytest.fixture
def job(tmp_path):
    return write_job(tmp_path / "job")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, stdout and stderr."""

    def run(*words):
        return main([str(word) for word in words]), *capsys.readouterr()

    return run
