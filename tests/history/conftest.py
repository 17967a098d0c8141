import json

import pytest

from commtrace.cli import main


@pytest.fixture
def printed(capsys):
    """Runs a command, and gives what it printed."""

    def run(*words, status=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == status
        return "".join(capsys.readouterr()[: 1 + (status == 2)])

    return run


@pytest.fixture
def report(printed):
    return lambda *words: json.loads(printed("report", *words, "--json"))
