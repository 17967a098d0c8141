"""Give the rows of one logical collective, and a send and its receive, the same `match_id`."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from commtrace.analysis.alignment import Sequence, comparable, find_shift
from commtrace.analysis.calls import (
    IS_POINT_TO_POINT,
    NEVER,
    batches,
    by_rank,
    clock_numbers,
    is_op,
    on_backend,
)
from commtrace.analysis.clocks import ClockErrors, on_one_clock
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_COUNTED = pl.col("group").is_not_null() & pl.col("seq").is_not_null()
_IS_COLLECTIVE = _COUNTED & ~is_op("send", "recv", "custom")
_CHANNEL = ["group", "sender", "receiver", "tag"]
_SHIFT = {"rank": pl.Int32, "group": pl.Categorical, "shift": pl.Int64}


def match(tables: Tables) -> tuple[pl.Series, list[str]]:
    """The `match_id` of each row, and notes. Ids are dense, and rise with position in a group."""
    unaligned: dict[str, set[int]] = defaultdict(set)
    ids = _collective_ids(tables, unaligned)
    tables = replace(tables, collectives=tables.collectives.with_columns(match_id=ids))
    for keys in (_channel_positions(tables, unaligned), _custom_positions(tables.collectives)):
        if keys.height:
            first = ids.to_frame().select(pl.first().max().fill_null(-1) + 1).item()
            numbers = keys.select(pl.struct("stream", "position").rank("dense").cast(pl.Int64) - 1)
            ids = ids.rechunk().scatter(keys["row"], numbers.to_series() + first)
    notes = [
        f"In group {group}, the calls of {name_ranks(ranks)} cannot be aligned with their peers': "
        "their records begin at different calls, and nothing shows which. They are left unmatched."
        for group, ranks in unaligned.items()
    ]
    return ids.alias("match_id"), notes


def _collective_ids(tables: Tables, unaligned: dict[str, set[int]]) -> pl.Series:
    shifts = pl.DataFrame(_collective_shifts(tables), schema=_SHIFT, orient="row")
    for rank, group, _ in shifts.filter(pl.col("shift").is_null()).iter_rows():
        unaligned[group].add(rank)

    def positions(batch: pl.DataFrame) -> pl.DataFrame:
        calls = batch.select("rank", "group", position=pl.when(_IS_COLLECTIVE).then("seq"))
        if shifts.height:
            calls = calls.join(
                shifts.with_columns(moved=True), ["rank", "group"], "left", maintain_order="left"
            ).with_columns(pl.col("position") + pl.when("moved").then("shift").otherwise(0))
        return calls.select("group", "position")

    parts = [positions(batch) for batch in batches(tables.collectives)]
    matches = pl.concat(part.drop_nulls().unique() for part in parts).unique().sort("group", "position")
    matches = matches.with_columns(match_id=pl.int_range(pl.len(), dtype=pl.Int64))
    return pl.concat(
        part.join(matches, ["group", "position"], "left", maintain_order="left")["match_id"] for part in parts
    )


def _collective_shifts(tables: Tables) -> list[tuple[int, str, int | None]]:
    """What to add to a member's `seq`, in each group that was in use before one of them began tracing."""
    starts = tables.group_starts.filter(
        pl.col("backend_seq").ne_missing(0).any().over("group") & (pl.len().over("group") > 1)
    )
    fake = tables.groups.filter(pl.col("backend").eq_missing("fake"))["group"].to_list()
    calls, clocks, columns = (
        by_rank(tables.collectives),
        clock_numbers(tables.ranks),
        comparable(tables.groups),
    )
    shifts: list[tuple[int, str, int | None]] = []
    for (group,), members in starts.group_by("group", maintain_order=True):
        if group in fake:
            continue
        counts = dict(members.select("rank", "backend_seq").iter_rows())
        placed: list[tuple[int, Sequence, int]] = []
        # Whoever began first has seen the most of what the others have.
        for rank in sorted(counts.keys() & calls.keys(), key=lambda rank: (counts[rank] or 0, rank)):
            own = calls[rank].lazy().filter(_IS_COLLECTIVE & (pl.col("group") == group))
            rows = own.select(*columns, position="seq").collect()
            if rows.is_empty():
                continue
            sequence = Sequence.of(rows)
            shift = None if placed else 0
            for peer, reference, base in placed:
                hint = None if None in (counts[rank], counts[peer]) else counts[rank] - counts[peer]
                found = find_shift(reference, sequence, hint, NEVER * (clocks.get(rank) != clocks.get(peer)))
                # Equal counts that no other shift explains are a real disagreement, for `diagnose` to report.
                if found is not None or hint == 0:
                    shift = base + (found or 0)
                    break
            shifts.append((rank, group, shift))
            if shift is not None:
                placed[1:] = [(rank, sequence, shift)]
    return shifts


def _channel_positions(tables: Tables, unaligned: dict[str, set[int]]) -> pl.DataFrame:
    """Each send's and receive's place in its channel: the messages from one rank to another under one tag."""
    sends = is_op("send")
    calls = (
        tables.collectives.lazy()
        .with_row_index("row")
        .filter(IS_POINT_TO_POINT & _COUNTED & pl.col("peer").is_not_null())
        .select(
            "row",
            "group",
            "seq",
            sends=sends,
            sender=pl.when(sends).then("rank").otherwise("peer"),
            receiver=pl.when(sends).then("peer").otherwise("rank"),
            tag=pl.when(~on_backend(tables.groups, "nccl")).then("tag").fill_null(0),
            gloo=on_backend(tables.groups, "gloo"),
        )
        .collect()
    )
    pair = ["group", "sender", "receiver"]
    end = [*pair, "sends"]
    # A receive from any source is counted when it returns, but messages arrive in the order of posting.
    calls = calls.with_columns(pl.col("seq").sort().over(end), tagged=pl.col("tag").n_unique().over(pair) > 1)
    # Missing records hide how many messages each tag has had, so only those after the last gap are counted.
    missing = pl.col("seq") - pl.int_range(pl.len()).over(end)
    calls = calls.with_columns(missing=missing)
    calls = calls.filter(~pl.col("tagged") | (pl.col("missing") == pl.col("missing").max().over(end)))
    calls = calls.with_columns(cut=pl.col("missing").max().over(pair))
    before_cut = (pl.col("seq") < pl.col("cut")).sum()
    within_tag = (pl.int_range(pl.len()) - before_cut).over(*_CHANNEL, "sends")
    calls = calls.with_columns(
        position=pl.when("tagged").then(within_tag).otherwise("seq"),
        stream=pl.struct(pl.col("group").to_physical(), *_CHANNEL[1:]).rank("dense"),
    )
    doubtful = pl.col("tagged") & (pl.col("cut") > 0)
    for rank in ("sender", "receiver"):
        starts = tables.group_starts.select("group", pl.col("rank").alias(rank), "backend_seq")
        # Only Gloo's count includes sends and receives, so only its zero proves that there had been none.
        flag = pl.col("backend_seq").eq_missing(0).alias(f"fresh_{rank}")
        calls = calls.join(starts.select("group", rank, flag), ["group", rank], "left", maintain_order="left")
        doubtful |= (~pl.col(f"fresh_{rank}") | ~pl.col("gloo")) & pl.col(f"fresh_{rank}").is_not_null()
    shifts = _channel_shifts(tables, calls.filter(doubtful), unaligned)
    shift = pl.col("stream").replace_strict(shifts, default=0, return_dtype=pl.Int64) if shifts else pl.lit(0)
    position = pl.col("position") + shift * (~pl.col("sends")).cast(pl.Int64)
    return calls.select("row", "stream", position).drop_nulls()


def _channel_shifts(
    tables: Tables, calls: pl.DataFrame, unaligned: dict[str, set[int]]
) -> dict[int, int | None]:
    """What to add to the positions of each channel's receives."""
    if calls.is_empty():
        return {}
    # A few messages fit almost any offset, so let the collectives settle the clocks first.
    tables = on_one_clock(tables)
    columns, errors = comparable(tables.groups), ClockErrors(tables.ranks)
    began_late = set(tables.group_starts.filter(pl.col("backend_seq").ne_missing(0))["rank"])
    details = (
        tables.collectives.lazy().with_row_index("row").filter(IS_POINT_TO_POINT).select("row", *columns)
    )
    calls = calls.join(details.collect(), "row")
    shifts = {}
    for (stream, group, sender, receiver), channel in calls.group_by("stream", "group", "sender", "receiver"):
        ends = channel.partition_by("sends", as_dict=True)
        if len(ends) == 2:
            sent, received = Sequence.of(ends[True,]), Sequence.of(ends[False,])
            error = int(errors.between(np.array([sender]), np.array([receiver]))[0])
            trusted = not (began_late & {sender, receiver} or channel["cut"][0])
            shifts[stream] = find_shift(sent, received, 0, error, trusted)
            if shifts[stream] is None:
                unaligned[group] |= {sender, receiver}
    return shifts


def _custom_positions(collectives: pl.DataFrame) -> pl.DataFrame:
    """The user numbers custom collectives. A number that comes again is the next call of that number."""
    name = pl.col("group", "operator").to_physical()
    return (
        collectives.lazy()
        .with_row_index("row")
        .filter(is_op("custom") & _COUNTED)
        .select(
            "row",
            stream=pl.struct(name, "seq").rank("dense"),
            position=pl.int_range(pl.len()).over("rank", "group", "operator", "seq"),
        )
        .collect()
    )
