"""The tracks that say what a rank was doing, and ends that are only bounds, as Perfetto reads them."""

from dataclasses import replace

import pytest

from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.select import Numbers, Period, select
from commtrace.export.formats import export
from commtrace.tables import schema
from tests.export.runs import AWKWARD, EPOCH, call, tables
from tests.support.perfetto import imported


def span(rank, kind, start, end, **columns):
    return {
        "rank": rank,
        "kind": kind,
        "start_ns": EPOCH + start,
        "end_ns": EPOCH + end,
        "step": 0,
        **columns,
    }


def message(rank, op, start, end, stage, microbatch, phase="forward", **columns):
    return call(
        rank, start, end, op, is_async=True, stage=stage, microbatch=microbatch, phase=phase, **columns
    )


def varied_run():
    """Each rank is a case of its own."""
    calls = [
        # No spans. The reduction runs on, behind the next layer.
        call(0, 10, 20, module="model.layers.0"),
        call(0, 30, 40, module="model.layers.0.attention.qkv"),
        call(0, 50, 60, module="model.layers.0.attention.out"),
        call(0, 70, 80, module="model.layers.1.mlp"),
        call(0, 90, 95, phase="other"),
        call(0, 100, 105, phase="backward", module="model.layers.0", cause_detail="prefetch"),
        call(0, 110, 120, phase="recompute", module="model.layers.1.mlp"),
        call(0, 130, 190, phase="backward", module="model.layers.1", is_async=True),
        call(0, 150, 200, phase="backward", module=AWKWARD),
        call(0, 210, 220, phase="backward", module="", step=1),
        # Spans on the CPU, and spans ahead of a device.
        call(1, 10, 20),
        call(2, 500, 600, device_ns=100, issue_ns=EPOCH + 10),
        # A middle stage without spans, whose schedule runs twice in the step.
        message(3, "recv", 0, 10, 1, 0),
        message(3, "recv", 11, 40, 1, 1),
        message(3, "send", 30, 31, 1, 0),
        message(3, "send", 60, 61, 1, 1),
        message(3, "recv", 62, 70, 1, 0, "backward"),
        message(3, "send", 90, 91, 1, 0, "backward"),
        message(3, "recv", 100, 110, 1, 0),
        message(3, "send", 130, 131, 1, 0),
        message(4, "send", 30, 31, 0, 0),
    ]
    spans = [
        span(1, "data", 0, 5),
        span(1, "forward", 5, 50),
        span(1, "gc", 30, 40),
        span(1, "optimizer", 60, 70),
        span(2, "forward", 5, 50),
        span(4, "forward", 0, 30, stage=0, microbatch=0),
        span(4, "forward", 40, 50, stage=2, microbatch=0),
        span(4, "backward", 50, 80, stage=0, microbatch=0),
    ]
    return replace(tables(calls), spans=schema.from_rows(schema.SPANS, spans))


def read(run, path, whole=None):
    """For each rank and track: the slices' names, starts and ends, from the first slice's start."""
    export(run, path, whole=whole)
    slices, arrows, _ = imported(path)
    tracks = {}
    for piece in slices:
        name = f"{piece['parent']['name']} > {piece['name']}" if piece["parent"] else piece["name"]
        start = piece["ts"] - slices[0]["ts"]
        tracks.setdefault((piece["rank"], piece["track"]), []).append((name, start, start + piece["dur"]))
    return tracks, arrows


@pytest.fixture(scope="module", params=["pftrace", "json"])
def tracks(request, tmp_path_factory):
    return read(varied_run(), tmp_path_factory.mktemp("activities") / f"a.{request.param}")[0]


def test_without_spans_a_phase_reaches_from_its_first_call_to_its_last(tracks):
    assert tracks[0, "phases"] == [
        ("forward", 10, 80),
        ("backward", 110, 200),
        ("backward > recompute", 110, 120),
        ("backward", 210, 220),
    ]


def test_modules_are_layers_with_their_parts_and_a_prefetch_is_not_among_them(tracks):
    assert tracks[0, "modules"] == [
        ("model.layers.0", 10, 60),
        ("model.layers.0 > attention", 30, 60),
        ("model.layers.1", 70, 80),
        ("model.layers.1 > mlp", 70, 80),
        ("model.layers.1", 110, 120),
        ("model.layers.1 > mlp", 110, 120),
        ("model.layers.1", 130, 150),
        (AWKWARD, 150, 200),
        ("the root module", 210, 220),
    ]


def test_recorded_phases_and_pauses_keep_their_own_times(tracks):
    assert tracks[1, "phases"] == [("forward", 5, 50), ("optimizer", 60, 70)]
    assert tracks[1, "pauses"] == [("data fetch", 0, 5), ("garbage collection", 30, 40)]


def test_a_device_has_phases_apart_from_its_hosts(tracks):
    assert tracks[2, "phases on the host"] == [("forward", 5, 50)]
    assert tracks[2, "phases"] == [("forward", 500, 600)]


def test_each_stage_has_a_track_of_microbatches(tracks):
    assert tracks[3, "microbatches: stage 1"] == [
        ("F0", 10, 30),
        ("F1", 40, 60),
        ("B0", 70, 90),
        ("F0", 110, 130),
    ]
    assert tracks[4, "microbatches: stage 0"] == [("F0", 0, 30), ("B0", 50, 80)]
    assert tracks[4, "microbatches: stage 2"] == [("F0", 40, 50)]
    assert [name for name, *_ in tracks[4, "phases"]] == ["forward", "forward", "backward"]
    assert (3, "phases") not in tracks


def test_bounds_have_a_track_of_their_own_and_a_send_ends_with_its_recv(tmp_path):
    loose = {"is_async": True, "done_exact": False, "phase": "other"}
    calls = [call(0, 100 * n, 1000, "send", _match=n, **loose) for n in range(4)]
    calls += [call(1, 100 * n + 10, 100 * n + 30, "recv", _match=n, phase="other") for n in range(3)]
    calls += [call(1, 500, 900, "reduce_scatter", **loose)]
    run = tables(calls)
    sends = [("send", *times) for times in ((0, 30), (100, 130), (200, 230), (300, 1000))]

    tracks, arrows = read(run, tmp_path / "a.pftrace")
    assert tracks[0, "in flight, upper bound: group 0"] == sends and len(arrows) == 3
    assert tracks[1, "in flight, upper bound: group 0"] == [("reduce_scatter", 500, 900)]
    assert {name for name, *_ in tracks[1, "thread 7"]} == {"recv"}
    alone, _ = read(select(run, Numbers.parse("0")), tmp_path / "b.pftrace", whole=run)
    assert alone == {(0, "in flight, upper bound: group 0"): sends}


def taking_turns():
    """In each step of 1,000 ns, rank 1 is late to one all-reduce, and rank 0 to the next."""
    calls, steps = [], []
    for step, begin in enumerate(range(0, 3000, 1000)):
        for rank, starts in enumerate([(100, 900), (400, 600)]):
            for seq, (start, end) in enumerate(zip(starts, (500, 1000), strict=True), 2 * step):
                calls.append(call(rank, begin + start, begin + end, seq=seq, step=step, mesh_dim="tp"))
            steps.append((rank, step, begin, begin + 1000))
    return join_ranks(tables(calls, steps=steps, end=3000))


def path_in(tracks):
    stretches = (
        (*each, rank) for (rank, track), own in tracks.items() if track == "critical path" for each in own
    )
    return sorted(stretches, key=lambda stretch: stretch[1])


@pytest.mark.parametrize("points_at_once", [1, 1000])
def test_the_critical_path_runs_through_whichever_rank_is_late(tmp_path, monkeypatch, points_at_once):
    monkeypatch.setattr("commtrace.export.timeline.path_tracks._POINTS_AT_ONCE", points_at_once)
    path = path_in(read(taking_turns(), tmp_path / "a.pftrace")[0])
    step = [("computation", 0, 400), ("all_reduce on tp", 400, 500)]
    step += [("computation", 500, 900), ("all_reduce on tp", 900, 1000)]
    assert [each[:3] for each in path] == [
        (name, 1000 * n + a, 1000 * n + b) for n in range(3) for name, a, b in step
    ]
    assert [rank for name, *_, rank in path if name == "computation"] == [1, 0] * 3


def test_a_selection_keeps_its_own_part_of_the_whole_runs_path(tmp_path):
    whole = taking_turns()
    part = select(whole, Numbers.parse("1"), period=Period(EPOCH, 1200e-9, 2000e-9))
    path = path_in(read(part, tmp_path / "a.json", whole)[0])
    assert [each for each in path if each[0] == "computation"] == [("computation", 0, 200, 1)]


def test_a_long_timeline_says_how_to_get_its_path(cli, job, tmp_path, monkeypatch):
    monkeypatch.setattr("commtrace.export.timeline.path_tracks._MOST_CALLS_A_RANK", 2)
    for options, has_path in (([], False), (["--steps", "1-2"], True)):
        errors = cli("export", job, "-o", tmp_path / "a.json", *options)[2]
        assert ("critical path" in (tmp_path / "a.json").read_text()) == has_path
        assert ("no critical path" in errors) != has_path
