"""What the reader makes of spans, samples and events, whole or damaged."""

import pytest

from commtrace.tables import schema
from commtrace.tables.journal.header import read_header
from commtrace.tables.reader import read
from tests.support.journal_writer import T0, UNIX_T0, JournalWriter


def test_spans_are_in_order_of_their_start_with_each_ranks_own_names(tmp_path):
    with JournalWriter(tmp_path, 0, 2, ranks_per_host=2) as journal:
        journal.span("gc", T0 + 20, T0 + 30, source="b.py:2")
        journal.span("forward", T0 + 10, T0 + 40, source="a.py:1", module="", stage=3, microbatch=0, step=5)
    with JournalWriter(tmp_path, 1, 2) as journal:
        journal.span("data", T0 + 1, T0 + 2, source="a.py:1")
        journal.span(9, T0 + 1, T0 + 2)
        journal.span("data", T0 + 2, T0 + 1)
    tables = read(tmp_path)
    assert tables.spans.schema == schema.SPANS
    assert tables.spans.drop("thread").rows() == [
        (0, "forward", UNIX_T0 + 10, UNIX_T0 + 40, 5, "a.py:1", "", 3, 0),
        (0, "gc", UNIX_T0 + 20, UNIX_T0 + 30, 0, "b.py:2", None, None, None),
        (1, "data", UNIX_T0 + 1, UNIX_T0 + 2, 0, "a.py:1", None, None, None),
    ]
    assert tables.ranks["ranks_per_host"].to_list() == [2, None]


def test_samples_are_in_order_of_time_and_like_spans_are_no_progress(tmp_path):
    with JournalWriter(tmp_path, 0, 1) as journal:
        journal.sample(T0 + 9, cpu_ns=7, read_bytes=-1, written_bytes=-1, thread=4)
        journal.sample(T0 + 3, cpu_ns=1, read_bytes=2, written_bytes=3)
        journal.span("forward", T0 + 1, T0 + 2)
    assert read(tmp_path).stall_samples.rows() == [
        (0, UNIX_T0 + 3, None, 1, 2, 3),
        (0, UNIX_T0 + 9, 4, 7, None, None),
    ]
    assert not any(read_header(journal.path).written.values())


@pytest.mark.parametrize(
    "fields",
    [
        b"",
        b"\xff{",
        b"[" * 100_000,
        b"[]",
        {"kind": "of a later release"},
        {"kind": "group_creation", "id": []},
        {"kind": "group_created", "id": 5},
    ],
    ids=range(7),
)
def test_an_event_that_cannot_be_read_is_left_out(tmp_path, fields):
    with JournalWriter(tmp_path, 0, 1) as journal:
        journal.event(T0 + 1, fields)
        journal.event(
            T0 + 2, {"kind": "group_creation", "id": 0, "ranks": [1 << 40], "stack": ["\udcff:1", 2]}
        )
        journal.event(T0 + 3, {"kind": "missing_gradients", "module": 1, "parameters": ["w", None]}, step=2)
    tables = read(tmp_path)
    creations = tables.group_creations.select("id", "function", "ranks", "status", "source")
    assert creations.rows() == [(0, None, [], "pending", "\\xff:1")]
    assert tables.missing_gradients.rows() == [(0, UNIX_T0 + 3, 2, None, ["w"])]
