"""What a `run` or an `exec` asks of every process under it."""

import json
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote


class Command(NamedTuple):
    id: str  # the same in all of its processes, and in no others
    folder: str  # absolute
    max_size: str | None = None
    stall_after: float | None = None
    log_dispatch: bool = False
    skip: Sequence[str] = ()

    def encode(self) -> str:
        """Text without quotes or spaces, since some launchers paste variables into a shell's command."""
        return quote(json.dumps(self._asdict()))

    @classmethod
    def decode(cls, text: str) -> "Command":
        """The text may come from another release of commtrace, in another environment."""
        fields = json.loads(unquote(text))
        return cls(**{name: fields[name] for name in cls._fields if name in fields})
