"""Small runs written out by hand, with times that count from EPOCH."""

import polars as pl

from commtrace.tables import schema

EPOCH = 1_790_000_000_123_456_789
AWKWARD = 'say "hi",\n\tnaïve 模型 [bold red]x[/] \x1b[2J\x07 </script><b>&amp;'


def call(rank, start, end, op="all_reduce", **columns):
    times = {"issue_ns": start, "start_ns": start, "done_ns": end}
    return {
        "rank": rank,
        "op": op,
        "group": "0",
        "dtype": "float32",
        "in_bytes": 64,
        "out_bytes": 64,
        "is_async": False,
        "done_exact": True,
        "status": "done" if end is not None else "pending",
        "blocked_ns": None if None in (start, end) else end - start,
        "step": 0,
        "phase": "forward",
        "source": "train.py:10",
        "cause": "redistribution" if "redistribution_id" in columns else "user",
        "thread": 7,
        **{name: None if time is None else EPOCH + time for name, time in times.items()},
        **columns,
    }


def redistribution(rank, start, end, src="[S(0)]", dst="[R]", **columns):
    return {
        "rank": rank,
        "src": src,
        "dst": dst,
        "kind": "explicit",
        "shape": [4, 4],
        "dtype": "float32",
        "mesh": "tp",
        "start_ns": EPOCH + start,
        "end_ns": None if end is None else EPOCH + end,
        "status": "done" if end is not None else "pending",
        "step": 0,
        "phase": "forward",
        "source": "train.py:10",
        "thread": 7,
        **columns,
    }


def tables(calls, redistributions=(), steps=(), backend="gloo", end=1_000_000, notes=()):
    """Ids count up on each rank. Steps are (rank, step, start, end), and a call may give its `match_id`."""
    calls, redistributions = _numbered(calls), _numbered(redistributions)
    ranks = sorted({row["rank"] for row in calls + redistributions})
    matched = {"match_id": pl.Int64} if any("match_id" in row for row in calls) else {}
    groups = [
        {"group": group, "name": group, "backend": backend, "size": len(ranks), "ranks": ranks}
        for group in dict.fromkeys(row["group"] for row in calls)
    ]
    steps = [
        {"rank": rank, "step": step, "start_ns": EPOCH + start, "end_ns": EPOCH + stop, "complete": True}
        for rank, step, start, stop in steps
    ]
    life = {"clock": 0, "host": "a", "state": "closed", "start_ns": EPOCH, "end_ns": EPOCH + end}
    return schema.Tables(
        world_size=len(ranks),
        collectives=schema.from_rows(pl.Schema({**schema.COLLECTIVES, **matched}), calls),
        redistributions=schema.from_rows(schema.REDISTRIBUTIONS, redistributions),
        groups=schema.from_rows(schema.GROUPS, groups),
        steps=schema.from_rows(schema.STEPS, steps),
        ranks=schema.from_rows(schema.RANKS, [{"rank": rank, **life} for rank in ranks]),
        notes=tuple(notes),
    )


def _numbered(rows):
    counts, numbered = {}, []
    for row in sorted(rows, key=lambda row: row["rank"]):
        counts[row["rank"]] = counts.get(row["rank"], -1) + 1
        numbered.append({"id": counts[row["rank"]], **row})
    return numbered
