"""What every terminal report is made of. All text goes through `plain`, because any of it may be a user's."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import IO

from rich.cells import cell_len, chop_cells
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.text import Text

WIDTH = 100
_NARROWEST = 80
_FIGURE_WIDTH = 8
_INDENT = "    "
DETAIL_WIDTH = WIDTH - len(_INDENT)
_LONGEST_SOURCE = 48


class _Console(Console):
    def on_broken_pipe(self) -> None:
        # Rich would exit with status 1, which here means a finding.
        raise BrokenPipeError


def console(file: IO[str] | None = None) -> Console:
    """At most `WIDTH` columns wide, and safe for text that the stream's encoding lacks."""
    file = file or sys.stdout
    if hasattr(file, "reconfigure"):
        file.reconfigure(errors="backslashreplace")
    made = _Console(file=file, markup=False, emoji=False, highlight=False, force_jupyter=False)
    made.width = min(max(made.width, _NARROWEST), WIDTH) if made.is_terminal else WIDTH
    return made


def printable(text: str) -> str:
    """`text` with a visible escape for each character that a terminal would obey or hide."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style, overflow="fold")


def heading(title: str, remark: str = "") -> Text:
    return Text.assemble("\n", plain(title, "bold"), plain(f"  {remark}" if remark else "", "dim"))


def table(label: str, figures: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> RenderableType:
    """A column of text, which wraps, and then columns of figures, which do not.

    Where a row's text has several lines, those after the first run on below the figures.
    """
    header = [plain(name, "underline") for name in (label, *figures)]
    return _Table(
        [header, *([cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows)]
    )


@dataclass(frozen=True)
class _Table:
    """Rich's own table has no cell that spans columns."""

    rows: list[list[Text]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = list(zip_longest(*self.rows, fillvalue=Text()))[1:]
        widths = [2 + max(_FIGURE_WIDTH, *(cell.cell_len for cell in column)) for column in columns]
        room = max(options.max_width - sum(widths), _FIGURE_WIDTH)
        for label, *figures in self.rows:
            first, *details = label.split("\n", allow_blank=True)
            line, *rest = first.wrap(console, room, overflow="fold")
            line = Text.assemble(line, " " * (room - line.cell_len))
            for figure, width in zip(figures, widths, strict=False):
                line.append(" " * (width - figure.cell_len)).append(figure)
            for detail in details:
                wrapped = detail.wrap(console, options.max_width - len(_INDENT), overflow="fold")
                rest += (Text.assemble(_INDENT, part) for part in wrapped)
            for text in (line, *rest):
                text.rstrip()
                yield text


@dataclass(frozen=True)
class Numbered:
    """Paragraphs that hang beside a number. Rich's own padding would fill each line with spaces."""

    number: int
    paragraphs: list[Text]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        margin = f"{self.number}.".ljust(4)
        for paragraph in self.paragraphs:
            for line in paragraph.wrap(console, options.max_width - len(margin), overflow="fold"):
                line.rstrip()
                yield Text.assemble(margin, line)
                margin = " " * len(margin)


def count(number: float | None) -> str:
    return "-" if number is None else f"{number:,.2f}".rstrip("0").rstrip(".")


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < abs(share) < 0.0995 else f"{share:.0%}"


def size(number_of_bytes: float | None) -> str:
    return _scaled(number_of_bytes, ("B", "kB", "MB", "GB", "TB", "PB"))


def duration(nanoseconds: float | None, exact: bool = True) -> str:
    bound = "" if exact or nanoseconds is None else "<"
    if nanoseconds is not None and (hours := nanoseconds / 3600e9) >= 1:
        return bound + (f"{hours:.1f} h" if hours < 48 else f"{hours / 24:,.1f} days")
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


def command_line(words: Sequence[str], width: int = WIDTH) -> str:
    """A command to paste into a shell. Backslashes carry it on where it would pass `width` columns."""
    lines = [" "]
    for word in words:
        pieces = [word]
        if cell_len(_quoted(word)) > width - 4:
            # An escape can be many times as long as its character.
            pieces = chop_cells(word, max(1, (width - 8) * cell_len(word) // cell_len(_quoted(word)) - 8))
        first, *rest = map(_quoted, pieces)
        if cell_len(lines[-1]) + cell_len(first) > width - 3:
            lines[-1:] = [lines[-1] + " ", " "]
        lines[-1] += " " + first
        lines += rest
    return "\\\n".join(lines)


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(escaped)}'"
