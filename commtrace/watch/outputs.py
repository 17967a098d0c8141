"""Where a watch's events go: above a live view, or out as lines of text or of JSON."""

import json
import select
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.text import Text

from commtrace.report import terminal
from commtrace.watch.events import Event
from commtrace.watch.snapshot import Snapshot
from commtrace.watch.view import draw, event_line


class Lines:
    """Standard output carries the events and nothing else."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._console, self._errors = terminal.console(), terminal.console(sys.stderr)

    def announce(self, event: Event) -> None:
        if self._as_json:
            print(json.dumps(event.as_row()), flush=True)
        else:
            self._console.print(event_line(event), soft_wrap=True)

    def tell(self, message: str) -> None:
        self._errors.print(terminal.plain(message), soft_wrap=True)

    def show(self, snapshot: Snapshot) -> None:
        """A line is written only for an event."""

    def pause(self, seconds: float) -> None:
        """Raises BrokenPipeError as soon as the reader has gone: the next event may be weeks away."""
        poll = select.poll()
        poll.register(1, 0)
        if poll.poll(1000 * max(seconds, 0)):
            raise BrokenPipeError


class Screen(Lines):
    def __init__(self, title: str) -> None:
        super().__init__(as_json=False)
        self._title, self._errors = title, self._console if sys.stderr.isatty() else self._errors
        self.live = Live(Text(), console=self._console, auto_refresh=False, redirect_stderr=False)

    def show(self, snapshot: Snapshot) -> None:
        self._console.size = shutil.get_terminal_size()
        self.live.update(draw(snapshot, self._title, self._console), refresh=True)


@contextmanager
def output_for(title: str, as_json: bool) -> Iterator[Lines]:
    console = terminal.console()
    if as_json or not (sys.stdout.isatty() and console.is_interactive):
        yield Lines(as_json)
        return
    screen = Screen(title)
    with screen.live:
        # A signal that ends the watch would leave the cursor hidden.
        console.show_cursor(True)
        yield screen
