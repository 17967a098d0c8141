"""What every terminal report is made of. All text goes through `plain`, because any of it may be a user's."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import IO, cast

from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

WIDTH = 100
_NARROWEST = 80
_LONGEST_SOURCE = 48


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with status 1, which here means a finding.
        raise BrokenPipeError


class _Table(Table):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Without the spaces that Rich leaves at the ends of lines."""
        for segments in Segment.split_lines(
            cast(Iterable[Segment], super().__rich_console__(console, options))
        ):
            line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
            line.rstrip()
            yield line


def console(file: IO[str] | None = None) -> Console:
    """At most `WIDTH` columns wide, and safe for text that the stream's encoding lacks."""
    file = file or sys.stdout
    if hasattr(file, "reconfigure"):
        file.reconfigure(errors="backslashreplace")
    made = _Console(file=file, markup=False, emoji=False, highlight=False)
    made.width = min(max(made.width, _NARROWEST), WIDTH) if made.is_terminal else WIDTH
    return made


def printable(text: str) -> str:
    """`text` with a visible escape for each character that a terminal would obey or hide."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def heading(title: str, remark: str = "") -> Text:
    return Text.assemble("\n", plain(title, "bold"), plain(f"  {remark}" if remark else "", "dim"))


def table(label: str, figures: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A column of text, which wraps, and then columns of figures, which do not."""
    made = _Table(box=None, header_style="underline", pad_edge=False, expand=True)
    made.add_column(plain(label), overflow="fold", ratio=1)
    for name in figures:
        made.add_column(plain(name), justify="right", no_wrap=True, min_width=8)
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return made


def count(number: float | None) -> str:
    return "-" if number is None else f"{number:,.2f}".rstrip("0").rstrip(".")


def size(number_of_bytes: float | None) -> str:
    return _scaled(number_of_bytes, ("B", "kB", "MB", "GB", "TB", "PB"))


def duration(nanoseconds: float | None, exact: bool = True) -> str:
    bound = "" if exact or nanoseconds is None else "<"
    return bound + _scaled(nanoseconds, ("ns", "us", "ms", "s"))


def _scaled(number: float | None, units: Sequence[str]) -> str:
    if number is None:
        return "-"
    power = 0
    while abs(number) >= 999.5 and power < len(units) - 1:
        number, power = number / 1000, power + 1
    decimals = 0 if power == 0 or abs(number) >= 99.95 else 1 if abs(number) >= 9.995 else 2
    return f"{number:,.{decimals}f} {units[power]}"


def short_source(source: str) -> str:
    """`file:line`, relative to the working folder if it lies there, and without leading folders if long."""
    parts = source.removeprefix(os.path.join(os.getcwd(), "")).split("/")
    shown = "/".join(parts)
    while cell_len(shown) > _LONGEST_SOURCE and len(parts) > 1:
        parts = parts[1:]
        shown = "/".join(["...", *parts])
    return shown


def modules(names: Sequence[str]) -> str | None:
    """The first of several layers that are alike, and how many follow."""
    if not names:
        return None
    return (names[0] or "the root module") + (f" (+{len(names) - 1:,} alike)" if len(names) > 1 else "")


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts `layers.2` before `layers.10`."""
    parts = re.split(r"([0-9]{1,18})", text)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def command_line(words: Sequence[str]) -> str:
    """A command to paste into a shell. Backslashes carry it on where it would pass `WIDTH` columns."""
    lines = [" "]
    for word in words:
        pieces = [word]
        if cell_len(_quoted(word)) > WIDTH - 4:
            # An escape can be many times as long as its character.
            pieces = chop_cells(word, max(1, (WIDTH - 8) * cell_len(word) // cell_len(_quoted(word)) - 8))
        first, *rest = map(_quoted, pieces)
        if cell_len(lines[-1]) + cell_len(first) > WIDTH - 3:
            lines[-1:] = [lines[-1] + " ", " "]
        lines[-1] += " " + first
        lines += rest
    return "\\\n".join(lines)


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
