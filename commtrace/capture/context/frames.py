"""The frames of a stack that the native tracer has met for the first time."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import TypeVar

from commtrace._user_files import FX_CODE, is_inductor_file
from commtrace.capture.compat.pieces import Code, variables_of
from commtrace.capture.context.names import SourceLine
from commtrace.capture.context.user_code import is_user_file, module_of
from commtrace.capture.native import extension

Value = TypeVar("Value")


@dataclass
class Frame:
    depth: int  # 0 is the innermost
    code: CodeType
    line: int

    @cached_property
    def module(self) -> str:
        return module_of(self.code.co_filename)

    @cached_property
    def is_user(self) -> bool:
        return is_user_file(self.code.co_filename)

    @cached_property
    def is_graph(self) -> bool:
        """Whether FX or Inductor generated the code."""
        filename = self.code.co_filename
        return not self.module and (filename.startswith(FX_CODE) or is_inductor_file(filename))

    @property
    def source_line(self) -> SourceLine:
        return SourceLine(self.code.co_filename, self.line, self.code.co_name)

    def runs(self, *pieces: Code) -> bool:
        return any(piece.matches(self.module, self.code.co_name) for piece in pieces)

    def has(self, variable: str) -> bool:
        return variable in variables_of(self.code)

    def slot_of(self, variable: str) -> "extension.LocalSlot":
        """Lets the native tracer read that local variable at each call. It reads nothing if there is none."""
        names = variables_of(self.code)
        if variable not in names:
            return extension.LocalSlot(-1, 0)
        if sys.version_info >= (3, 11):
            # An argument that is also a cell has one slot.
            return extension.LocalSlot(self.depth, list(dict.fromkeys(names)).index(variable))
        return extension.LocalSlot(self.depth, len(names) - 1 - names[::-1].index(variable))


class Frames(tuple[Frame, ...]):
    """Innermost first. The pieces of a feature that is off match none."""

    def running(self, *pieces: Code) -> Iterator[Frame]:
        trusted = [piece for piece in pieces if piece.feature.is_on]
        return (frame for frame in self if frame.module and frame.runs(*trusted))

    def find(self, *pieces: Code) -> Frame | None:
        return next(self.running(*pieces), None)

    def look_up(self, table: Mapping[Code, Value]) -> Value | None:
        """The value of the first piece that a frame runs."""
        return next((value for piece, value in table.items() if self.find(piece)), None)
