"""Say why a job hung, crashed or went wrong, from its joined tables."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import polars as pl

from commtrace.analysis.calls import IS_DONE, IS_POINT_TO_POINT, is_op, on_backend
from commtrace.analysis.problems.divergence import Divergence
from commtrace.analysis.problems.gradients import mixed_gradients
from commtrace.analysis.problems.groups import group_mismatch, numbered_creations
from commtrace.analysis.problems.handles import never_waited
from commtrace.analysis.problems.hangs import Hangs
from commtrace.analysis.problems.joining import Joining
from commtrace.analysis.problems.mismatches import find_mismatches
from commtrace.analysis.problems.problem import CallDescriber, Problem
from commtrace.analysis.problems.stalls import all_stalled, long_computations, still_working
from commtrace.analysis.problems.waits import RankStatus, rank_statuses
from commtrace.tables.schema import Tables
from commtrace.tables.text import counted

_MOST_CHANNELS = 16
_ENDINGS = ("dead", "raised")


@dataclass(frozen=True)
class Diagnosis:
    problems: list[Problem]  # causes only
    suspicions: list[Problem]  # what may be intended
    working: list[str]  # a sentence for each long silence that is no problem yet
    ranks: dict[int, RankStatus]  # each one's state, and the call that it waits in
    awaited: dict[int, list[int]]  # for each rank that has waited too long, those that it waits for

    @classmethod
    def of(cls, tables: Tables, running: Collection[int] = (), frozen: Collection[int] = ()) -> "Diagnosis":
        """A rank whose journal is open is dead unless it is `running` or `frozen`."""
        describer = CallDescriber(tables)
        mismatches, disagreeing = find_mismatches(tables, describer)
        ranks = rank_statuses(tables, describer, running, frozen)
        hangs = Hangs(ranks, describer, disagreeing)
        divergence = Divergence(tables, ranks, describer, disagreeing)
        symptoms = mismatches + hangs.problems()
        blamed = {rank for symptom in symptoms for rank in symptom.ranks}
        lost = [send for send in _lost_sends(tables, describer, ranks) if blamed.isdisjoint(send.ranks)]

        # Faults in making groups, and a standstill outside calls, explain whatever waits there are.
        creations = numbered_creations(tables)
        joining = Joining(tables, creations, ranks, describer).find()
        standstill, is_certain = joining or all_stalled(tables, ranks, describer) or (None, False)
        suspicions = []
        if miswired := group_mismatch(tables, creations, ranks, describer):
            waits = [symptom for symptom in symptoms if symptom.kind not in _ENDINGS]
            problems = [miswired.leading_to(waits[0]) if waits else miswired]
        elif standstill and is_certain:
            problems = [*mismatches, *lost, standstill]
        elif standstill:
            problems = [*mismatches, *lost, *(symptom for symptom in symptoms if symptom.kind in _ENDINGS)]
            if not all(rank in ranks and ranks[rank].is_working for rank in standstill.ranks):
                suspicions.append(standstill)
        else:
            problems = divergence.trace_back(symptoms + lost, hangs.awaited)
        problems += mixed_gradients(tables, describer, disagreeing)
        is_quiet = not problems and not suspicions
        suspicions += long_computations(ranks, describer) if is_quiet else ()
        suspicions += [*divergence.suspicions(), *never_waited(tables, describer)]
        working = still_working(tables, ranks, describer) if is_quiet else []
        return cls(problems, suspicions, working, ranks, hangs.awaited)


def diagnose(tables: Tables, running: Collection[int] = (), frozen: Collection[int] = ()) -> list[Problem]:
    return Diagnosis.of(tables, running, frozen).problems


def _lost_sends(tables: Tables, describer: CallDescriber, ranks: dict[int, RankStatus]) -> Iterator[Problem]:
    """Sends that held nobody up, and that their receiver finished without taking."""
    closed = {rank: status for rank, status in ranks.items() if status.state == "closed"}
    receivers = pl.DataFrame(
        [(rank, status.start_ns, status.end_ns) for rank, status in closed.items() if status.complete],
        {"peer": pl.Int32, "began": pl.Int64, "ended": pl.Int64},
        orient="row",
    )
    messages = tables.collectives.lazy().with_row_index("row").filter(IS_POINT_TO_POINT)
    received = messages.filter(is_op("recv"))
    lost = (
        messages.filter(is_op("send"), pl.col("_match").is_not_null(), pl.col("rank").is_in(list(closed)))
        # Gloo ends a send only once it is received, perhaps outside the receiver's trace.
        .filter(~on_backend(tables.groups, "fake"), ~(IS_DONE & on_backend(tables.groups, "gloo")))
        .select("row", "rank", "peer", "group", "_match", "issue_ns", done=IS_DONE)
        .join(received.select("_match"), "_match", "anti")
        # A receive from any source that was never waited on may have taken it.
        .join(
            received.filter(pl.col("peer").is_null()).select("group", peer="rank"), ["group", "peer"], "anti"
        )
        .join(receivers.lazy(), "peer")
        .filter(
            pl.col("issue_ns") > pl.col("began"), ~pl.col("done") | (pl.col("issue_ns") < pl.col("ended"))
        )
        .group_by("rank", "peer")
        .agg(pl.col("row").min(), pl.len())
        .sort("row")
        .head(_MOST_CHANNELS)
        .collect()
    )
    for sender, receiver, row, count in lost.iter_rows():
        call, last = tables.collectives.row(row, named=True), closed[receiver].last_call
        summary = f"rank {receiver} finished without a recv for {counted(count, 'send')} of rank {sender}."
        details = describer.sides([call], "called") + describer.sides([last] if last else [], "last called")
        yield Problem.of("unmatched_send", [sender, receiver], summary, details)
