"""Both timeline formats, as Perfetto's own engine reads them."""

import gzip
import json
import random

import polars as pl
import pytest

from commtrace.export.formats import export
from commtrace.export.timeline import lanes, perfetto
from commtrace.export.timeline.model import Track
from commtrace.tables.schema import public
from tests.export.runs import AWKWARD, EPOCH, call, redistribution, tables
from tests.support.perfetto import imported, query

FORMATS = ["pftrace", "json"]
END = 100_000


def eventful_run():
    calls = [
        call(0, 110, 190, "all_gather", redistribution_id=0, out_bytes=128, _match=1, tag=1),
        call(1, 150, 191, "all_gather", _match=1, tag=2),
        call(2, 120, 192, "all_gather", _match=1, tag=3),
        call(0, 310, 900, "reduce_scatter", redistribution_id=1, is_async=True, tag=4),
        call(0, 320, 950, is_async=True, redistribution_id=1, tag=5),
        call(0, 1000, 1100, "broadcast", redistribution_id=2, tag=6),
        call(0, 1050, 1200, "barrier", thread=8, in_bytes=0, out_bytes=0, tag=7),
        call(1, 2000, 2600, "recv", is_async=True, _match=2, tag=8),
        call(0, 2500, 2550, "send", is_async=True, _match=2, tag=9),
        call(1, 3000, 3010, "send", is_async=True, _match=3, tag=10),
        call(0, 3500, 3510, "recv", is_async=True, _match=3, tag=11),
        call(1, 4000, 4010, "recv", is_async=True, _match=4, tag=12),
        call(2, 4500, 4510, "send", is_async=True, _match=4, tag=13),
        call(1, 5000, 5001, status="failed", error=AWKWARD, tag=14),
        call(2, 6000, None, tag=15),
        call(1, 7000, None, is_async=True, _abandoned=True, tag=16),
        call(1, None, None, issue_ns=EPOCH + 8000, is_async=True, tag=17),
        call(1, None, None, tag=18),
        call(10, 500, 600, "all_to_all", in_splits=[0, 1 << 40], out_splits=[], module=AWKWARD, tag=19),
    ]
    calls[-1].update(stack="a.py:1\0b.py:2", _code="private")
    causes = [
        redistribution(0, 100, 200),
        redistribution(0, 300, 400, "[P]", "[S(1)]"),
        redistribution(0, 1000, 1100, "[P]", "[R]"),
        redistribution(0, 1100, 1100, "[R]", "[S(0)]"),
        redistribution(2, 5900, None),
    ]
    return tables(calls, causes, [(0, 0, 0, 2000), (0, 1, 2000, END)], end=END)


@pytest.fixture(scope="module", params=FORMATS)
def trace(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("timeline") / f"run.{request.param}"
    export(eventful_run(), path)
    return imported(path)


@pytest.fixture
def calls(trace):
    return {piece["args"]["tag"]: piece for piece in trace[0] if piece["category"] == "collective"}


def test_every_row_with_a_time_is_one_slice_of_its_own_length(trace, calls):
    slices = [piece for piece in trace[0] if piece["category"] not in ("mark", "phase", "module")]
    assert len(slices) == 18 + 5 + 2
    for row in eventful_run().collectives.drop_nulls("done_ns").iter_rows(named=True):
        piece = calls[row["tag"]]
        assert piece["rank"] == row["rank"]
        assert piece["ts"] - slices[0]["ts"] == row["start_ns"] - EPOCH
        assert piece["dur"] == row["done_ns"] - row["start_ns"]
    steps = [(piece["name"], piece["dur"]) for piece in slices if piece["track"] == "steps"]
    assert steps == [("step 0", 2000), ("step 1", END - 2000)]


def test_every_public_column_is_an_argument(calls):
    expected = {}
    for name, value in public(eventful_run().collectives).row(-1, named=True).items():
        if isinstance(value, list):
            expected.update({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif value is not None:
            expected[name] = value
    assert calls[19]["args"] == expected
    assert expected["module"] == AWKWARD


def test_a_redistribution_lies_over_its_collective(calls):
    assert calls[1]["parent"]["name"] == "[S(0)] -> [R]"
    assert calls[1]["parent"]["args"]["shape[1]"] == 4
    assert calls[6]["parent"]["name"] == "[P] -> [R]"


def test_threads_and_overlapping_calls_get_tracks_of_their_own(calls):
    assert (calls[6]["track"], calls[7]["track"]) == ("thread 7", "thread 8")
    assert calls[4]["track"] == calls[5]["track"] == "in flight: group 0"
    assert calls[4]["parent"] is calls[5]["parent"] is None


def test_unfinished_calls_say_so(trace, calls):
    assert (calls[14]["name"], calls[14]["args"]["error"]) == ("all_reduce (failed)", AWKWARD)
    assert (calls[15]["name"], calls[15]["dur"]) == ("all_reduce (pending)", END - 6000)
    assert calls[15]["parent"]["name"] == "[S(0)] -> [R] (pending)"
    assert calls[16]["dur"] == 0
    assert calls[17]["dur"] == END - 8000


def test_arrows_lead_from_cause_to_call_through_the_members_and_from_send_to_recv(trace):
    def label(end):
        return label(end["parent"]) if end["category"] == "mark" else end["args"].get("tag", end["name"])

    found = [(label(source), label(target)) for source, target in trace[1]]
    assert [piece["parent"]["args"]["tag"] for piece in trace[0] if piece["category"] == "mark"] == [8]
    outliving = [("[P] -> [S(1)]", 4), ("[P] -> [S(1)]", 5)]
    by_arrival = [(1, 3), (3, 2)]
    # The recv tagged 12 ends before its send begins, which only clock error can cause.
    sends = [(9, 8), (10, 11)]
    assert sorted(found, key=str) == sorted(outliving + by_arrival + sends, key=str)


def test_the_counter_follows_the_bytes_in_flight(trace):
    slices, _, samples = trace
    assert all(sample["name"].startswith("bytes in flight") for sample in samples)
    first = [(sample["ts"] - slices[0]["ts"], sample["value"]) for sample in samples if sample["rank"] == 0]
    assert first[:6] == [(110, 128), (190, 0), (310, 64), (320, 128), (900, 64), (950, 0)]
    assert [sample["value"] for sample in samples if sample["rank"] == 2][-1] == 64


@pytest.mark.parametrize("suffix", FORMATS)
def test_members_that_arrive_together_are_still_chained(suffix, tmp_path):
    calls = [call(rank, 10, 20 + rank, _match=0) for rank in range(4)]
    export(tables(calls), tmp_path / f"a.{suffix}")
    slices, arrows, _ = imported(tmp_path / f"a.{suffix}")
    assert sum(piece["category"] == "collective" for piece in slices) == 4
    assert sorted(sorted(end["rank"] for end in arrow) for arrow in arrows) == [[0, 1], [1, 2], [2, 3]]


def test_perfetto_orders_ranks_by_number(tmp_path):
    export(eventful_run(), tmp_path / "a.pftrace")
    (rows,) = query(
        tmp_path / "a.pftrace",
        """include perfetto module viz.summary.track_event;
           select name from _track_event_tracks_ordered_groups where name glob 'rank *' order by order_id""",
    )
    assert [row["name"] for row in rows] == ["rank 0", "rank 1", "rank 2", "rank 10"]


def test_chrome_orders_ranks_by_index_and_by_name(tmp_path):
    export(eventful_run(), tmp_path / "a.JSON.gz")
    events = json.loads(gzip.decompress((tmp_path / "a.JSON.gz").read_bytes()))["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    indexes = [event["args"]["sort_index"] for event in events if event["name"] == "process_sort_index"]
    assert names == sorted(names) == ["rank 00", "rank 01", "rank 02", "rank 10"]
    assert indexes == [0, 1, 2, 10]


@pytest.mark.parametrize("suffix", FORMATS)
def test_extra_tracks_keep_their_slices_however_they_overlap(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(lanes, "_BATCH_CELLS", 100)
    monkeypatch.setattr(perfetto, "_MOST_INTERNED", 20)
    generator = random.Random(0)
    hour = 3_600_000_000_000
    spans = [(generator.randrange(-40, 200), generator.choice([0, 1, 2, 5, 30])) for _ in range(400)]
    spans += [(24 * hour + generator.randrange(10**6), generator.randrange(10**4)) for _ in range(100)]
    slices = pl.DataFrame(
        [(f"op {number}", start, start + length) for number, (start, length) in enumerate(spans)],
        schema=["name", "start_ns", "end_ns"],
        orient="row",
    )
    arguments = slices.select(nan=float("nan"), ratio=0.5, label="name")
    export(tables([]), tmp_path / f"a.{suffix}", extra_tracks=[Track(3, "operators", slices, arguments)])

    found, _, _ = imported(tmp_path / f"a.{suffix}")
    first = min(start for start, _ in spans)
    assert sorted((piece["name"], piece["ts"] + first, piece["dur"]) for piece in found) == sorted(
        (f"op {number}", *span) for number, span in enumerate(spans)
    )
    assert all(piece["args"] == {"ratio": 0.5, "label": piece["name"]} for piece in found)
    assert {(piece["rank"], piece["track"]) for piece in found} == {(3, "operators")}
    assert max(piece["depth"] for piece in found) > 2


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_run_without_calls_is_still_a_valid_trace(suffix, tmp_path):
    export(tables([]), tmp_path / f"a.{suffix}")
    assert imported(tmp_path / f"a.{suffix}") == ([], [], [])
