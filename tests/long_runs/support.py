"""Runs a command on a run in one piece and in tiny parts. The first is the oracle of the second."""

import contextlib
import io
import json
from unittest import mock

import polars as pl

from commtrace.analysis import parts
from commtrace.cli import main
from tests.support.generated_runs import EPOCH
from tests.support.journal_writer import T0, JournalWriter

_SITE = ("mesh_dim", "dtype", "reduce_op", "is_async", "device")
_CONTEXT = ("module", "phase", "cause", "cause_detail")
_NUMBERS = ("in_numel", "out_numel", "seq", "step", "peer", "tag", "blocked_ns", "done_exact")


def as_journals(tables, folder):
    """Writes a simulated job's tables, in small chunks."""

    def time(value):
        return 0 if value is None else value - EPOCH + T0

    for rank in tables.ranks.iter_rows(named=True):
        own = pl.col("rank") == rank["rank"]
        process = {"host": rank["host"], "clock": f"boot{rank['clock']}", "job": "simulated"}
        times = {"start_ns": time(rank["start_ns"]), "end_ns": time(rank["end_ns"])}
        with JournalWriter(
            folder, rank["rank"], tables.world_size, state=rank["state"], chunk_size=4096, **process, **times
        ) as journal:
            groups = {
                name: journal.group(name, members, backend=backend, backend_seq=0)
                for name, members, backend in tables.groups.select("group", "ranks", "backend").iter_rows()
                if rank["rank"] in members
            }
            for call in tables.collectives.filter(own).iter_rows(named=True):
                site, context, numbers = (
                    {name: call[name] for name in names if call[name] is not None}
                    for names in (_SITE, _CONTEXT, _NUMBERS)
                )
                place = [
                    -1 if call[name] is None else call[name] for name in ("bucket", "stage", "microbatch")
                ]
                stack = list(filter(None, (call["stack"] or call["source"] or "").split("\0")))
                journal.collective(
                    site=journal.site(call["op"], group=groups[call["group"]], **site),
                    context=journal.context(stack=stack, numbers=place, **context),
                    status=call["status"],
                    waiting=bool(call["_waiting"]),
                    abandoned=bool(call["_abandoned"]),
                    **numbers,
                    **{name: time(call[name]) for name in ("issue_ns", "start_ns", "done_ns", "wait_ns")},
                )
            for step in tables.steps.filter(own, "complete").iter_rows(named=True):
                journal.step(step["step"], time(step["start_ns"]), time(step["end_ns"]))
            for span in tables.spans.filter(own).iter_rows(named=True):
                where = {name: span[name] for name in ("step", "source", "stage") if span[name] is not None}
                journal.span(span["kind"], time(span["start_ns"]), time(span["end_ns"]), **where)
    return folder


@contextlib.contextmanager
def parts_of(calls, context=None):
    with mock.patch.multiple(parts, PART_CALLS=calls, CONTEXT_CALLS=context or calls // 2):
        yield


def printed(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([*map(str, words)])
    return output.getvalue()


def both(calls, *words):
    """The JSON from one piece, and from parts of so many calls."""
    whole = json.loads(printed(*words, "--json"))
    with parts_of(calls):
        return whole, json.loads(printed(*words, "--json"))
