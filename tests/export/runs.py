"""Small runs written out by hand, with times that count from EPOCH."""

import polars as pl

from commtrace.tables import schema
from tests.support.journal_writer import T0, JournalWriter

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
    """Ids count up on each rank. Steps are (rank, step, start, end), and a call may give its `_match`."""
    calls, redistributions = _numbered(calls), _numbered(redistributions)
    ranks = sorted({row["rank"] for row in calls + redistributions})
    matched = {"_match": pl.Int64} if any("_match" in row for row in calls) else {}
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


def write_job(
    folder, ranks=2, steps=3, module="layers.0", source="/job/train.py:7", backend="gloo", **header
):
    """Journals in which each step, of 10 ms, gathers 4,000 bytes. The last rank comes 2 ms late."""
    for rank in range(ranks):
        with JournalWriter(folder, rank, ranks, **header) as journal:
            group = journal.group("0", list(range(ranks)), description=module, backend=backend)
            site = journal.site("all_gather", group=group, mesh_dim="tp")
            context = journal.context(module=module, stack=[source], code="y = f(x)", cause="redistribution")
            layout = journal.layout("[S(0)]", "[R]", mesh="tp", mesh_shape=[ranks])
            for step in range(steps):
                begin = header.get("start_ns", T0) + step * 10_000_000
                issue, done = begin + (3_000_000 if rank == ranks - 1 else 1_000_000), begin + 4_000_000
                common = {"context": context, "step": step}
                cause = journal.redistribution(
                    start_ns=issue - 100_000, end_ns=done + 200_000, layout=layout, shape=[10, 100], **common
                )
                journal.collective(
                    issue_ns=issue,
                    done_ns=done,
                    blocked_ns=done - issue,
                    site=site,
                    in_numel=1000 // ranks,
                    out_numel=1000,
                    redistribution_id=cause,
                    **common,
                )
                journal.step(step, begin, begin + 10_000_000)
    return folder


def _numbered(rows):
    counts, numbered = {}, []
    for row in sorted(rows, key=lambda row: row["rank"]):
        counts[row["rank"]] = counts.get(row["rank"], -1) + 1
        numbered.append({"id": counts[row["rank"]], **row})
    return numbered
