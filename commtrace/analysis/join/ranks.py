"""Join the ranks' tables: match their calls, put them on one clock, and say what each call cost."""

from dataclasses import replace

from commtrace.analysis.join.clocks import on_one_clock
from commtrace.analysis.join.cost import costs
from commtrace.analysis.join.matching import match
from commtrace.analysis.join.outside_steps import with_bounds_of_steps
from commtrace.tables.schema import Tables


def join_ranks(tables: Tables) -> Tables:
    """The tables on one clock, with the columns that need more than one rank. Unknown stays null.

    `collectives` gains `match_id`, `wait_for_peers_ns`, `transfer_ns`, `late_rank`, `algbw_gbps` and
    `busbw_gbps`. `ranks` gains `clock_offset_ns`, `clock_drift_ppm` and `clock_uncertainty_ns`.
    """
    if "_match" in tables.collectives.columns:
        return tables
    if not tables.collectives["rank"].is_sorted():
        tables = replace(tables, collectives=tables.collectives.sort("rank", maintain_order=True))
    ids, notes = match(tables)
    tables = replace(tables, collectives=tables.collectives.with_columns(ids), notes=(*tables.notes, *notes))
    tables = with_bounds_of_steps(on_one_clock(tables))
    return replace(tables, collectives=tables.collectives.with_columns(costs(tables)))
