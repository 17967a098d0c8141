"""Traces as they arrive: in any spelling, among other files, or broken."""

import codecs
import copy
import gzip
import json
import random
import tracemalloc

import pytest

from commtrace import CommtraceError
from commtrace.cli import main
from commtrace.tables.kineto import document
from commtrace.tables.reader import read
from tests.tables.traces import Trace, metadata

CALLS = 20


def sample(rank=0, world_size=2, calls=CALLS):
    trace = Trace(rank, world_size)
    trace.annotation("ProfilerStep#1", 0, 100 * calls)
    for number in range(calls):
        trace.nccl("allreduce_", 100 * number, metadata("allreduce", number), (100 * number + 20, 30))
        trace.kernel("gemm", 100 * number + 35, 40, launched=100 * number + 15)
        trace.span('decoy}, {"ph": é', 100 * number, 1, {"nested": [[{"name": 1}, {"name": 2}]]})
    return trace


def refusal(path):
    with pytest.raises(CommtraceError) as caught:
        read(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


SPELLINGS = {
    "compact": lambda trace: trace.text(separators=(",", ":")).encode(),
    "indented": lambda trace: trace.text(indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode(),
    "sorted keys": lambda trace: trace.text(sort_keys=True).encode(),
    "events first": lambda trace: json.dumps({"traceEvents": [], **trace.top}).encode(),
    "byte order mark": lambda trace: codecs.BOM_UTF8 + trace.text().encode(),
    "utf-16": lambda trace: trace.text(ensure_ascii=False).encode("utf-16"),
    "latin-1": lambda trace: trace.text(ensure_ascii=False).encode("latin-1"),
    "gzip": lambda trace: gzip.compress(codecs.BOM_UTF8 + trace.text().encode()),
    "bare quotes": lambda trace: trace.text().replace('"gemm"', '"a "b" C:\\dir"').encode(),
    "bare infinity": lambda trace: (
        trace.text().replace('"device": 0', '"x": inf, "y": , "device": 0').encode()
    ),
}


@pytest.mark.parametrize("block_size", [701, document.BLOCK_SIZE])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_and_block_size_change_nothing(tmp_path, monkeypatch, spelling, block_size):
    expected = read(sample(1).write(tmp_path / "plain" / "a.json"))
    monkeypatch.setattr(document, "BLOCK_SIZE", block_size)
    (tmp_path / "A.JSON").write_bytes(SPELLINGS[spelling](sample(1)))
    tables = read(tmp_path)
    assert tables.collectives.height == CALLS
    assert tables.collectives.equals(expected.collectives)
    assert tables.kernels.equals(expected.kernels)


def test_a_bare_array_of_events_is_a_trace(tmp_path):
    (tmp_path / "old").write_text(json.dumps(sample().events))
    tables = read(tmp_path / "old")
    assert (tables.collectives.height, tables.world_size) == (CALLS, None)
    assert tables.notes[0] == "The trace does not say which rank it is, and is shown as rank 0."


def test_stray_files_and_our_own_exports_are_ignored(tmp_path):
    for rank in range(2):
        sample(rank).write(tmp_path / f"{rank}.json")
    assert (
        main(["export", str(tmp_path), "--with-profile", str(tmp_path), "-o", str(tmp_path / "out.json")])
        == 0
    )
    strays = {"config.json": '{"lr": 1}', "empty.json": "", "list.json": "[1]", "0.json.bak": sample().text()}
    strays |= {"._0.json": "\0\5", "other.json": '{"schemaVersion": 2}', "bad.json": "{", "log.gz": "text"}
    for name, text in strays.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "logs.tar.gz").write_bytes(gzip.compress(bytes(100)))
    tables = read(tmp_path)
    assert (tables.collectives.height, tables.notes) == (2 * CALLS, ())


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_file_cut_off_anywhere_is_named(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(document, "BLOCK_SIZE", 2000)
    data, path = compress(sample(calls=4).text().encode()), tmp_path / "a.pt.trace.json"
    for size in [0, 3, *range(20, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:size])
        assert refusal(tmp_path).startswith(f"{path} is cut off"), size


def test_invalid_json_is_quoted(tmp_path):
    (tmp_path / "a.json").write_text(sample().text().replace('"dur": 30,', '"dur": 30 oops,', 1))
    assert "a.json is not valid JSON" in refusal(tmp_path)
    assert "oops" in refusal(tmp_path)


def test_two_files_for_one_rank_and_mixed_runs_are_refused(tmp_path):
    sample(1).write(tmp_path / "a.json")
    sample(1).write(tmp_path / "b.json")
    assert "two traces of rank 1, a.json and b.json" in refusal(tmp_path)
    sample(0, world_size=4).write(tmp_path / "b.json")
    assert "different world sizes" in refusal(tmp_path)
    sample(None).write(tmp_path / "b.json")
    assert "b.json does not say which rank" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("stem", "ranks", "note"), [("rank", [2, 10], "file's name"), ("t", [0, 1], "order")]
)
def test_traces_with_no_rank_take_one_from_their_names_and_say_so(tmp_path, stem, ranks, note):
    for number in (2, 10):
        sample(None, calls=number).write(tmp_path / f"{stem}{number}.json")
    tables = read(tmp_path)
    assert tables.collectives["rank"].to_list() == [ranks[0]] * 2 + [ranks[1]] * 10
    assert note in tables.notes[0]


def test_a_profile_begun_before_its_process_group_gets_its_rank_from_the_records(tmp_path):
    trace, world = Trace(None), {"group": ("0", [0, 1, 2, 3]), "Process_Group_Description": "default_pg"}
    trace.nccl("broadcast_", 0, metadata("broadcast", 1, Rank=0, **world))
    trace.nccl("allreduce_", 20, metadata("allreduce", 1, group=("1", [1, 3]), Rank=1))
    tables = read(trace.write(tmp_path / "a.json"))
    assert (tables.ranks["rank"].item(), tables.world_size) == (3, 4)


def test_values_of_any_type_give_tables_or_an_error(tmp_path):
    draw, trace = random.Random(0), sample(calls=2)
    group = {"pg_name": "0", "pg_size": 2, "ranks": [0, 1], "backend_config": "cuda:nccl"}
    trace.top["distributedInfo"]["pg_config"] = [group]
    shapes = {
        "Input Dims": [[2], [4], [], [], []],
        "Input type": ["int"],
        "Concrete Inputs": ["", "", "", "[1]"],
    }
    trace.span("c10d::alltoall_base_", 500, 5, shapes)
    odd = [
        None,
        -1,
        2**63,
        2**70,
        1e300,
        0.5,
        "",
        "²",
        "[1, x]",
        "[0, 0]",
        [],
        [[]],
        [[-1], [2**62] * 3],
        {},
        True,
    ]

    def slots(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from slots(value[key])

    readable = 0
    for _ in range(200):
        top = copy.deepcopy(trace.top)
        for holder, key in draw.sample(list(slots(top)), 2):
            holder[key] = draw.choice(odd)
        (tmp_path / "a.json").write_text(json.dumps(top))
        try:
            readable += read(tmp_path).collectives["cause"].null_count() == 0
        except CommtraceError as error:
            assert str(tmp_path) in str(error)
    assert readable > 50


def test_memory_does_not_follow_the_files_size(tmp_path):
    trace = sample()
    trace.events += [trace.span("aten::mm", 1, 1, {"Input Dims": "x" * 1000})] * 30_000
    size = trace.write(tmp_path / "a.json").stat().st_size
    tracemalloc.start()
    try:
        assert read(tmp_path).collectives.height == CALLS
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()


def test_the_report_shows_the_overlap_of_the_chosen_ranks(tmp_path, capsys):
    for rank in range(2):
        sample(rank).write(tmp_path / f"{rank}.json")
    assert main(["report", str(tmp_path), "--json", "--ranks", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["overlap"] == [
        {"rank": 1, "kernel_ns": CALLS * 30_000, "overlap_percent": 50.0, "exact_overlap_percent": 50.0}
    ]
    assert main(["report", str(tmp_path), "--all"]) == 0
    assert "50.00%" in capsys.readouterr().out
