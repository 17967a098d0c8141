"""Runs the user's command for each trouble that begins, and never waits for it while the job runs."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from commtrace.watch.events import Event

_SHOWN_BYTES = 4096
_LAST_WAIT_SECONDS = 10.0


@dataclass(frozen=True)
class _Started:
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    kind: str


class Hook:
    """`tell` is given each line that the command prints, once it has ended, and each failure."""

    def __init__(self, command: str, tell: Callable[[str], None]) -> None:
        self._command, self._tell = command, tell
        self._started: list[_Started] = []

    def start(self, event: Event) -> None:
        # Files, since a pipe would block one side or the other: a command need not read, and may outlive us.
        try:
            with tempfile.TemporaryFile() as given:
                given.write(json.dumps(event.as_row()).encode() + b"\n")
                given.seek(0)
                output = tempfile.TemporaryFile()  # noqa: SIM115
                process = subprocess.Popen(
                    self._command,
                    shell=True,
                    stdin=given,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            self._tell(f"--on-problem could not start for {event.trouble.kind}: {error.strerror or error}")
        else:
            self._started.append(_Started(process, output, event.trouble.kind))

    def collect(self) -> None:
        for started in [started for started in self._started if started.process.poll() is not None]:
            self._started.remove(started)
            with started.output as output:
                output.seek(max(output.seek(0, 2) - _SHOWN_BYTES, 0))
                for line in output.read(_SHOWN_BYTES).decode(errors="replace").splitlines():
                    self._tell(f"--on-problem: {line}")
            if status := started.process.returncode:
                how = f"status {status}" if status > 0 else f"signal {-status}"
                self._tell(f"--on-problem failed for {started.kind}, with {how}")

    def finish(self) -> None:
        deadline = time.monotonic() + _LAST_WAIT_SECONDS
        for started in self._started:
            with suppress(subprocess.TimeoutExpired):
                started.process.wait(max(deadline - time.monotonic(), 0))
        self.collect()
        for started in self._started:
            self._tell(f"--on-problem is left running for {started.kind}, as process {started.process.pid}")
