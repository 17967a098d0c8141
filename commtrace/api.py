"""The public front. It joins the layers, and imports each of them on first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from commtrace.tables.schema import Tables


class Run:
    """A traced job's tables."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables


def load(path: str | os.PathLike[str], *, run: int | None = None) -> Run:
    """Read a folder of journals, or one journal. `run` picks among several runs in a folder."""
    from commtrace.tables.reader import read

    return Run(read(path, run=run))
