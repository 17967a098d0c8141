"""Turns the report's text into HTML. Any of it may be a user's, so it is escaped first."""

import re
import textwrap

from markupsafe import Markup

from commtrace.report import terminal

# After a folder, or a part of a dotted name that is not a file's suffix.
_JOINTS = re.compile(r"(?<=/)|(?<=\.)(?=[A-Za-z_])(?!py[ciw]?\b)")
_INSIDE_A_NAME = re.compile(r"(?<=[_(,=])")
# A longer word would push a table's figures out of sight.
_LONGEST_WORD = 28


def breakable(text: str) -> Markup:
    """Lets a line break between the parts of a path, and inside a part only if it is very long."""
    words = (_JOINTS.split(word) for word in terminal.printable(text).split(" "))
    return Markup(" ").join(Markup("<wbr>").join(map(_short_enough, parts)) for parts in words)


def _short_enough(part: str) -> Markup:
    names = [part] if len(part) <= _LONGEST_WORD else _INSIDE_A_NAME.split(part)
    pieces = (textwrap.wrap(name, _LONGEST_WORD, break_on_hyphens=False) for name in names)
    return Markup("<wbr>").join(piece for each in pieces for piece in each)


def prose(text: str) -> Markup:
    """A sentence, with what stands between backticks set as code."""
    parts = re.split(r"`([^`]+)`", text)
    return Markup("").join(
        Markup("<code>{}</code>").format(breakable(part)) if position % 2 else breakable(part)
        for position, part in enumerate(parts)
    )
