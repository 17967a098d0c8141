"""A timeline means the same wherever the edges of its windows fall."""

import json
import random
from collections import Counter, defaultdict

import polars as pl

from commtrace.export import windows
from commtrace.export.formats import export
from commtrace.export.timeline import chains, lanes
from commtrace.export.timeline.model import Track
from commtrace.export.timeline.run_timeline import lay_out
from tests.export.runs import EPOCH, call, redistribution, tables
from tests.support.generated_runs import Job
from tests.support.perfetto import imported


def tangled_run(seed, ranks=2, count=60):
    """Tables and extra tracks, on so coarse a clock that many times are equal."""
    chance = random.Random(seed)
    calls, causes, steps = [], [], []
    for rank in range(ranks):
        cause_ids = [99]  # one that was dropped
        for number in range(count):
            issue, thread = 10 * number + chance.randrange(3), chance.choice([7, 7, 7, 8, None])
            columns = {"thread": thread, "step": number // 4, "_match": number}
            if chance.random() < 0.5:
                end = chance.choice([None, issue, *[issue + 5] * 4, issue + 25])
                cause_ids.append(len(cause_ids) - 1)
                causes.append(redistribution(rank, issue - chance.randrange(2), end, thread=thread))
                columns["redistribution_id"] = chance.choice([cause_ids[-1]] * 4 + cause_ids[::5])
            start = issue + chance.choice([0, 0, 0, 0, 20, 300])
            if start > issue:
                columns.update(issue_ns=EPOCH + issue, device_ns=5)
            done = chance.choice([None, start, start + 1, *[start + 5] * 4, start + 30, start + 200])
            if done is None:
                columns.update(chance.choice([{}, {"_abandoned": True}, {"start_ns": None}]))
            if chance.random() < 0.4:
                columns.update(chance.choice([{}, {"mesh_dim": "tp"}, {"group": "1"}]), is_async=True)
            op = ("send", "recv")[(rank + number) % 2] if number % 3 == 0 else "all_reduce"
            calls.append(call(rank, start, done, op, **columns))
        calls.append(call(rank, None, None))
        steps += [(rank, step, 40 * step, 40 * step + 40) for step in range(count // 4)]
    starts = [EPOCH + chance.randrange(10 * count) for _ in range(count // 2)]
    operators = pl.DataFrame(
        [(f"op {n}", start, start + chance.choice([0, 5, 50])) for n, start in enumerate(starts)],
        schema=["name", "start_ns", "end_ns"],
        orient="row",
    )
    extra = Track(0, "operators", operators, operators.select(label="name"))
    return tables(calls, causes, steps, end=10 * count + 400), [extra]


def meaning(path):
    """What Perfetto reads in a file, without the ids that it gives out as it goes."""
    slices, arrows, samples = imported(path)
    order = sorted({piece["track_id"] for piece in slices})

    def described(piece):
        place = (piece["rank"], piece["track"], order.index(piece["track_id"]), piece["ts"], piece["dur"])
        label = (piece["name"], piece["category"], *sorted(piece["args"].items()))
        return place, label, piece["parent"] and described(piece["parent"])

    return (
        Counter(map(described, slices)),
        Counter((described(source), described(target)) for source, target in arrows),
        sorted((sample["rank"], sample["ts"], sample["value"]) for sample in samples),
    )


def events_by_lane(path):
    """A JSON file's events, less what varies with the batch: which nulls it writes, and a time's last bit."""
    found = defaultdict(list)
    for event in json.loads(path.read_bytes(), parse_float=lambda text: round(float(text), 3))["traceEvents"]:
        event["args"] = {name: value for name, value in event.get("args", {}).items() if value is not None}
        found[event["pid"], event.get("tid")].append(event)
    return found


def use_windows_of(rows, monkeypatch):
    monkeypatch.setattr(windows, "_WINDOW_ROWS", rows)
    monkeypatch.setattr(chains, "_SORTED_ROWS", rows)
    monkeypatch.setattr(lanes, "_BATCH_CELLS", 50 * rows)


def test_perfetto_reads_the_same_timeline_from_tiny_windows_as_from_one(tmp_path, monkeypatch):
    run, extra_tracks = tangled_run(seed=0)
    export(run, tmp_path / "whole.pftrace", extra_tracks=extra_tracks)
    use_windows_of(5, monkeypatch)
    export(run, tmp_path / "cut.pftrace", extra_tracks=extra_tracks)

    slices, arrows, samples = whole = meaning(tmp_path / "whole.pftrace")
    assert any(label[0] == "ends" for _, label, _ in slices) and len(arrows) > 60 and len(samples) > 100
    assert meaning(tmp_path / "cut.pftrace") == whole


def test_json_has_the_same_events_from_tiny_windows_as_from_one(tmp_path, monkeypatch):
    run, extra_tracks = tangled_run(seed=1, ranks=3, count=30)
    export(run, tmp_path / "whole.json", extra_tracks=extra_tracks)
    use_windows_of(4, monkeypatch)
    export(run, tmp_path / "cut.json", extra_tracks=extra_tracks)
    assert events_by_lane(tmp_path / "cut.json") == events_by_lane(tmp_path / "whole.json")


def test_a_chain_runs_through_more_members_than_a_byte_can_place():
    found = chains.Chains(tables([call(rank, 100 - rank, 200, _match=3) for rank in range(70)]))
    arrows = found.arrows(pl.int_range(70, eager=True)).reverse()
    assert arrows["enters"].to_list() == [None, *arrows["leaves"][:-1]]
    assert arrows["leaves"].drop_nulls().n_unique() == 69


def test_the_first_slices_are_ready_before_the_later_windows_are_made(monkeypatch):
    job = Job(1)
    for _ in range(100):
        job.collective()
    use_windows_of(10, monkeypatch)
    (rank,) = lay_out(job.tables()).ranks
    *_, thread = rank.tracks
    made, arrows = [], chains.Chains.arrows
    monkeypatch.setattr(chains.Chains, "arrows", lambda self, rows: made.extend(rows) or arrows(self, rows))
    next(iter(thread.batches))
    assert made == list(range(10))
