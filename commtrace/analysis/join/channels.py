"""Place each send and receive in its channel: the messages from one rank to another under one tag."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT, batches, is_op, on_backend
from commtrace.analysis.join.alignment import CallSequence, comparable, find_shift
from commtrace.analysis.join.clocks import ClockErrors
from commtrace.tables.schema import Tables

_PAIR = ["group", "sender", "receiver"]
_END = [*_PAIR, "sends"]
_CHANNEL = [*_PAIR, "tag"]


@dataclass(frozen=True)
class Channels:
    """`table` has a row for each channel. It is `doubtful` if its two ends may count from different calls."""

    table: pl.DataFrame

    @classmethod
    def of(cls, tables: Tables) -> "Channels":
        parts = (
            calls.group_by(_CHANNEL).agg(pl.all("gloo"), pl.any("tagged"), cut=pl.max("missing"))
            for calls in _messages(tables)
        )
        table = pl.concat(parts).group_by(_CHANNEL).agg(pl.max("cut"), pl.all("gloo"), pl.any("tagged"))
        tagged = (pl.len() > 1) | pl.col("tagged").any()
        table = table.sort(_CHANNEL).with_columns(cut=pl.max("cut").over(_PAIR), tagged=tagged.over(_PAIR))
        doubtful = pl.col("tagged") & (pl.col("cut") > 0)
        for end in ("sender", "receiver"):
            fresh = pl.col("backend_seq").eq_missing(0).alias(f"fresh_{end}")
            table = table.join(
                tables.group_starts.select("group", fresh, pl.col("rank").alias(end)), ["group", end], "left"
            )
            # Only Gloo's count includes sends and receives, so only its zero proves that there had been none.
            doubtful |= pl.col(f"fresh_{end}").is_not_null() & ~(pl.col(f"fresh_{end}") & pl.col("gloo"))
        return cls(
            table.select(*_CHANNEL, "cut", "tagged", doubtful=doubtful)
            .sort(_CHANNEL)
            .with_row_index("channel")
        )

    def positions(self, tables: Tables, *columns: pl.Expr) -> Iterator[pl.DataFrame]:
        """The `row`, `channel` and `position` of each message, and whether it `sends`, in batches."""
        for calls in _messages(tables, *columns):
            calls = calls.drop("tagged").join(self.table, _CHANNEL, "left", maintain_order="left")
            position = pl.col("seq")
            if calls["tagged"].any():
                # Missing records hide how many messages each tag has had. Count from the pair's last gap.
                calls = calls.filter(~pl.col("tagged") | (pl.col("missing") == pl.max("missing").over(_END)))
                within_tag = pl.coalesce("earlier", pl.int_range(pl.len()))
                within_tag -= (pl.col("seq") < pl.col("cut")).sum()
                position = pl.when("tagged").then(within_tag.over("channel", "sends")).otherwise("seq")
            yield calls.with_columns(position=position)

    def shifts(self, tables: Tables) -> dict[int, int | None]:
        """What to add to the positions of the receives in each doubtful channel, or None if nothing shows it.

        A few messages fit almost any offset, so `tables` must be on one clock as far as collectives allow.
        """
        errors = ClockErrors(tables.ranks)
        began_late = set(tables.group_starts.filter(pl.col("backend_seq").ne_missing(0))["rank"])
        unpaired: dict[int, CallSequence] = {}
        shifts = {}
        for calls in self.positions(tables, *comparable(tables.groups)):
            for (channel, sends), rows in calls.filter("doubtful").group_by("channel", "sends"):
                sequence = CallSequence.of(rows)
                if (other := unpaired.pop(channel, None)) is None:
                    unpaired[channel] = sequence
                    continue
                is_cut = pl.col("tagged") & (pl.col("cut") > 0)
                sender, receiver, cut = rows.select("sender", "receiver", is_cut).row(0)
                error = int(errors.between(np.array([sender]), np.array([receiver]))[0])
                sent, received = (sequence, other) if sends else (other, sequence)
                shifts[channel] = find_shift(
                    sent, received, 0, error, not (cut or began_late & {sender, receiver})
                )
        return shifts


def _messages(tables: Tables, *columns: pl.Expr) -> Iterator[pl.DataFrame]:
    sends, first = is_op("send"), 0
    for batch in batches(tables.collectives):
        messages = (
            batch.lazy()
            .with_row_index("row", first)
            .filter(IS_POINT_TO_POINT)
            .drop_nulls(["group", "seq", "peer"])
            .select(
                "row",
                "group",
                "seq",
                *columns,
                *(["rank", "_message"] if tables.part else []),
                sends=sends,
                sender=pl.when(sends).then("rank").otherwise("peer"),
                receiver=pl.when(sends).then("peer").otherwise("rank"),
                tag=pl.when(~on_backend(tables.groups, "nccl")).then("tag").fill_null(0),
                gloo=on_backend(tables.groups, "gloo"),
            )
            # A receive from any source is counted when it returns, but messages arrive in order of posting.
            .with_columns(pl.col("seq").sort().over(_END), present=pl.int_range(pl.len()).over(_END))
            .with_columns(missing=pl.col("seq") - pl.col("present"))
            .with_columns(earlier=pl.lit(None, pl.Int64), tagged=False)
        )
        yield (_as_in_the_journal(messages, tables.ranks) if tables.part else messages).collect()
        first += batch.height


def _as_in_the_journal(messages: pl.LazyFrame, ranks: pl.DataFrame) -> pl.LazyFrame:
    """What a part leaves out is not `missing`: its reader counts the `earlier` messages with each tag."""

    def has_none(column: str) -> pl.Expr:
        return pl.col("rank").is_in(ranks.filter(pl.col(column) == 0)["rank"].implode())

    seq, number = pl.col("seq"), pl.col("_message")
    is_counted = has_none("lost_collectives") & number.is_not_null().all().over(_END)
    from_first = has_none("dropped_collectives") | (seq.min().over(_END) == 0)
    first_number = pl.when(from_first).then(0).otherwise(number.min().over(*_END, "tag"))
    return messages.with_columns(
        missing=pl.when(~is_counted).then("missing").when(from_first).then(0).otherwise(seq.min().over(_END)),
        earlier=pl.when(is_counted).then(number - first_number),
        # Other tags may be out of view.
        tagged=is_counted & from_first & (number != seq),
    )
