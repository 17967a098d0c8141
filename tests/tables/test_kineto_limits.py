"""Traces that would take all the memory or never end are refused after a bounded part has been read."""

import gzip
import json
import os
import sys
import tracemalloc

import pytest

from commtrace import CommtraceError
from commtrace.tables.kineto import document
from commtrace.tables.reader import read
from tests.tables.test_kineto_files import CALLS, refusal, sample
from tests.tables.traces import metadata

MIB = 1 << 20
HEAD = b'{"schemaVersion": 1, "traceEvents": ['
EVENT = b'{"ph": "X", "cat": "cpu_op", "name": "c10d::allreduce_", "pid": 1, "tid": 1, "ts": 1, "dur": 1}'

# A beginning, and what is then repeated.
ENDLESS = {
    "name": (HEAD + b'{"name": "', b"x"),
    "header value": (b'{"schemaVersion": 1, "host_name": "', b"x"),
    "header list": (b'{"schemaVersion": 1, "deviceProperties": [', b'{"id": 0}, '),
    "arguments": (HEAD + b'{"args": {"Input Dims": [', b"[1], "),
    "arguments that look like events": (HEAD + b'{"args": {"list": [', EVENT + b","),
    "number": (HEAD + b'{"ts": 1', b"0"),
    "whitespace between events": (HEAD + EVENT + b",", b" \n"),
    "whitespace at the end": (HEAD + EVENT + b"]}", b" "),
    "text after the events": (HEAD + EVENT + b'], "traceName": "', b"x"),
}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("case", ENDLESS)
def test_an_endless_value_is_refused_before_it_is_all_in_memory(tmp_path, monkeypatch, case, compress):
    monkeypatch.setattr(document, "BLOCK_SIZE", MIB // 64)
    monkeypatch.setattr(document, "MAX_EVENT_SIZE", MIB // 16)
    beginning, filler = ENDLESS[case]
    (tmp_path / "a.json").write_bytes(compress(beginning + filler * (16 * MIB // len(filler))))
    tracemalloc.start()
    try:
        assert "a.json is not a valid trace: one event, or the text around" in refusal(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_events_and_a_header_of_the_stated_size_are_read(tmp_path):
    trace, large = sample(), "x" * (16 * MIB - 1000)
    trace.span("aten::mm", 1, 1, {"Concrete Inputs": large})
    top = {"schemaVersion": 1, "note": large, **trace.top}
    (tmp_path / "a.json").write_text(json.dumps(top))
    assert read(tmp_path).collectives.height == CALLS


def test_events_may_begin_with_any_key(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "BLOCK_SIZE", 1000)
    monkeypatch.setattr(document, "MAX_EVENT_SIZE", 10_000)
    trace = sample(calls=200)
    trace.events[:] = [{"tts": 0, **event} for event in trace.events]
    assert read(trace.write(tmp_path / "a.json")).collectives.height == 200


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("kept", [0, 0.5, 1])
def test_a_trace_that_ends_in_zeros_is_refused(tmp_path, compress, kept):
    data, path = compress(sample().text().encode()), tmp_path / "a.pt.trace.json"
    path.write_bytes(data[: int(len(data) * kept)])
    os.truncate(path, 256 * MIB)
    assert refusal(tmp_path).startswith(
        (f"{path} is damaged: zeros", f"{path} is a damaged gzip", f"{path} is cut")
    )


def test_zeros_in_the_middle_are_refused_even_where_the_rest_is_valid(tmp_path):
    data = sample().text().encode()
    start, end = data.index(b"gemm"), data.rindex(b"gemm")
    (tmp_path / "a.json").write_bytes(data[:start] + bytes(end - start) + data[end:])
    assert "a.json is damaged: zeros" in refusal(tmp_path)


def test_stray_files_may_hold_zeros(tmp_path):
    sample().write(tmp_path / "a.json")
    (tmp_path / "logs.tar.gz").write_bytes(gzip.compress(b"log" + bytes(10_000)) + bytes(10_000))
    assert read(tmp_path).collectives.height == CALLS


def test_a_gzip_bomb_of_valid_events_is_refused_after_a_sound_beginning(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "COMPRESSION_WINDOW", 4 * MIB)
    sound = json.dumps(sample(calls=5000).events)[1:-1].encode()
    bomb = b',{"ph": "i", "name": "%s"}' % (b"x" * 200) * 100_000
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(HEAD + sound + bomb + b"]}"))
    assert "a.json.gz unpacks to more than 200 times its size" in refusal(tmp_path)
    (tmp_path / "a.json.gz").write_bytes(HEAD + sound + bomb + b"]}")
    assert read(tmp_path).collectives.height == 5000


def test_nesting_of_any_depth_gives_tables_or_a_refusal(tmp_path):
    trace = sample(calls=1)
    trace.nccl("allreduce_", 500, metadata("DEEP", 1))
    outcomes = set()
    for depth in [*range(sys.getrecursionlimit() - 150, sys.getrecursionlimit(), 2), 10**6]:
        (tmp_path / "a.json").write_text(trace.text().replace('"DEEP"', "[" * depth + "]" * depth))
        try:
            outcomes.add(read(tmp_path).collectives.height)
        except CommtraceError as error:
            outcomes.add(str(error))
    assert outcomes == {2, f"{tmp_path}/a.json is not a valid trace: it is nested too deeply"}


def test_names_with_no_end_on_one_line_are_refused(tmp_path):
    """Repairing each of them by scanning the rest of the line would take hours."""
    (tmp_path / "a.json").write_bytes(HEAD + b"{" + b'"name": "a' * 200_000 + b"}]}")
    assert "a.json is not valid JSON" in refusal(tmp_path)
