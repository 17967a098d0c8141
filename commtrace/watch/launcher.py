"""Whether a job whose ranks have all ended may yet be started again."""

import math
from collections.abc import Collection
from pathlib import Path

from commtrace.tables.journal.header import Header

# Long enough to tell dead ranks from a file server that has paused.
_SETTLING_SECONDS = 5.0
# For a rendezvous, and for the new ranks to import torch.
_RESTART_SECONDS = 300.0


class Launchers:
    """The torchrun agents of one attempt. It is asked in every round, to learn which are on this machine."""

    def __init__(self) -> None:
        self._local: set[str] = set()

    def seconds_to_wait(self, headers: Collection[Header]) -> float:
        """How long after the end of these ranks another attempt may still begin."""
        alive = set(filter(_is_alive, {header.agent for header in headers if header.agent}))
        self._local |= alive
        if all(header.state in ("closed", "stopped") for header in headers):
            return 0
        if alive:
            return math.inf
        remote = (header for header in headers if header.agent not in self._local)
        may_restart = any(header.attempt < (header.max_restarts or 0) for header in remote)
        return _RESTART_SECONDS if may_restart else _SETTLING_SECONDS


def _is_alive(agent: str) -> bool:
    pid, _, start = agent.partition(":")
    try:
        # The fields after the program's name, which may hold spaces.
        fields = Path(f"/proc/{int(pid)}/stat").read_bytes().rpartition(b")")[2].split()
        return fields[0] != b"Z" and int(fields[19]) == int(start)
    except (OSError, ValueError, IndexError):
        return False
