"""What has been copied out of one journal to be decoded: all of it, a part, or a live window."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from commtrace.tables.journal.chunks import Records
from commtrace.tables.journal.definitions import Ids
from commtrace.tables.journal.fragments import Values
from commtrace.tables.journal.graphs import Graph
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.history import History
from commtrace.tables.journal.layout import Stream
from commtrace.tables.part import Ranges


@dataclass(frozen=True)
class Contents:
    header: Header
    ids: Ids
    graphs: dict[int, Graph]
    records: dict[Stream, Records]
    attachments: Values
    first_kept: dict[Stream, int]  # the lowest id in the tables of calls, redistributions and replays
    missing: dict[Stream, int]  # records that the file should hold, and does not
    truncated: bool
    damaged: bool
    history: History | None = None

    # The rest is for less than the whole journal.
    oldest: Iterable["Contents"] | None = None  # pieces with the records that the history counts too
    steps: Ranges | None = None  # those to give rows to
    # The ids of the replays to give rows to. The others are there to number the records after them.
    replays: np.ndarray | None = None
    # The ids of sends and receives among the records, and the `_message` of each.
    messages: np.ndarray = field(default_factory=lambda: np.empty((2, 0), np.int64))
