"""A frame of a stack that the native tracer has met for the first time."""

import sys
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any

from commtrace.capture.context.names import SourceLine
from commtrace.capture.context.user_code import FX_CODE, TORCH_ROOT, is_inductor_file, is_user_file
from commtrace.capture.native import extension


@dataclass
class Frame:
    depth: int  # 0 is the innermost
    code: CodeType
    line: int

    @cached_property
    def torch_file(self) -> str:
        """The path below torch's folder, or the empty string."""
        filename = self.code.co_filename
        return filename[len(TORCH_ROOT) :] if filename.startswith(TORCH_ROOT) else ""

    @cached_property
    def is_user(self) -> bool:
        return is_user_file(self.code.co_filename)

    @cached_property
    def is_graph(self) -> bool:
        """Whether FX or Inductor generated the code."""
        filename = self.code.co_filename
        return not self.torch_file and (filename.startswith(FX_CODE) or is_inductor_file(filename))

    @property
    def source_line(self) -> SourceLine:
        return SourceLine(self.code.co_filename, self.line, self.code.co_name)

    def runs(self, torch_file: str, *functions: str) -> bool:
        return self.torch_file == torch_file and self.code.co_name in functions

    def has(self, variable: str) -> bool:
        code = self.code
        return variable in code.co_varnames or variable in code.co_cellvars or variable in code.co_freevars

    def probe(self, variable: str) -> Any:
        """Lets the native tracer read that local variable at each call. It reads nothing if there is none."""
        names = [*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars]
        if variable not in names:
            return extension.LocalSlot(-1, 0)
        if sys.version_info >= (3, 11):
            # An argument that is also a cell has one slot.
            return extension.LocalSlot(self.depth, list(dict.fromkeys(names)).index(variable))
        return extension.LocalSlot(self.depth, len(names) - 1 - names[::-1].index(variable))
