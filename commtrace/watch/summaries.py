"""For a job so large that the window holds few of its steps, the step summaries stand in for the calls."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.graph.model import Graph
from commtrace.analysis.history.delays import Delays
from commtrace.analysis.history.stretches import Stretches
from commtrace.analysis.slowdowns import Slowdown
from commtrace.analysis.slowdowns.ongoing import Ongoing
from commtrace.analysis.slowdowns.phases import PASSES
from commtrace.analysis.slowdowns.spells import Spell
from commtrace.analysis.slowdowns.stages import stages_of_ranks
from commtrace.analysis.slowdowns.work import describe, describe_collections
from commtrace.tables.journal.cursor import Cursor


@dataclass(frozen=True)
class Layout:
    """What summaries do not say of a job, from its calls."""

    stages: dict[int, int]
    spans: pl.DataFrame  # each rank's kinds of span, and their lines

    @classmethod
    def of(cls, graph: Graph) -> "Layout":
        return cls(stages_of_ranks(graph), graph.tables.spans.select("rank", "kind", "source").unique())


def last_summaries(cursor: Cursor, count: int) -> pl.DataFrame:
    """Of the last steps that every rank has finished, a row for each rank."""
    is_single = pl.col("complete") & (pl.col("steps") == 1) & (pl.col("first_step") > 0)
    rows = cursor.summaries().filter(is_single)
    is_shared = pl.len().over("first_step") == pl.col("rank").n_unique()
    return rows.filter(is_shared).filter(pl.col("first_step") > pl.max("first_step") - count)


def split_of(summaries: pl.DataFrame, graph: Graph) -> pl.DataFrame:
    """Like `step_split`. The time that a rank was held is divided as it is among the calls of `graph`."""
    shares = graph.points.group_by("rank").agg(share=pl.sum("waiting_ns") / pl.sum("held_ns").clip(1))
    total = pl.col("end_ns") - pl.col("start_ns")
    held = pl.min_horizontal("held_ns", total)
    waiting = held * pl.col("share").fill_null(0)
    return summaries.join(shares, "rank", "left").select(
        "rank",
        step="first_step",
        total_ns=total,
        compute_ns=total - held,
        exposed_transfer_ns=held - waiting,
        waiting_ns=waiting,
    )


def ongoing_in(summaries: pl.DataFrame, layout: Layout) -> Iterator[Ongoing]:
    """Nothing is replayed, so each cost is an upper bound."""
    run = Stretches(summaries, layout.stages)
    if len(run.ranks) < 2:
        return
    lengths = np.nanmedian(run.length, 0)
    for delay in Delays(run).by_cause(blamed=()):
        spell = Spell(lengths, delay.amounts.max(0)).latest()
        if spell is None or not delay.at_fault:
            continue
        ranks, steps = (
            run.ranks[delay.rows].tolist(),
            run.first[-len(spell.lost_ns) :][spell.strikes].tolist(),
        )
        text = describe_collections(ranks)
        if delay.kind != "garbage_collection":
            text = describe(delay.kind, ranks, spell.lost_ns[spell.strikes])
        lost, share = spell.lost_ns.sum(), min(spell.lost_ns.sum() / spell.lengths_ns.sum(), 1)
        message = f"{text}. That costs at most {share:.0%} of the latest steps."
        place = _place(summaries.filter(pl.col("first_step").is_in(steps)), layout, ranks, lost / len(steps))
        yield Ongoing(Slowdown(delay.kind, ranks, steps, None, message, round(lost), share, []), spell, place)


def _place(summaries: pl.DataFrame, layout: Layout, ranks: list[int], excess: float) -> str | None:
    """The kind of span that holds half of the excess, with its line if the window has one."""
    is_own, times = pl.col("rank").is_in(ranks), pl.col(f"{kind}_ns" for kind in PASSES)
    own, others = (summaries.filter(who).select(times.median()).to_numpy()[0] for who in (is_own, ~is_own))
    # The peers wait for the slow rank inside their passes, so only what it has beyond them counts.
    beyond = np.nan_to_num(own - others)
    if beyond.max() < excess / 2:
        return None
    kind = list(PASSES)[beyond.argmax()]
    sources = layout.spans.filter(is_own, kind=kind)["source"].drop_nulls().unique()
    return f"in {PASSES[kind]}" + (f" at {sources[0]}" if len(sources) == 1 else "")
