"""Keeps those calls of a long run that a diagnosis can turn on, so that one diagnosis covers all its parts.

An excerpt holds whole matches only. A call whose peer was left out would look like one that had none.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_DONE, Flags, by_rank, group_size, integers, is_op, match_count
from commtrace.analysis.problems.divergence import mixtures
from commtrace.analysis.problems.gradients import changed_reductions
from commtrace.analysis.problems.handles import is_dropped
from commtrace.analysis.problems.mismatches import mismatched
from commtrace.analysis.problems.problem import CallDescriber
from commtrace.analysis.problems.sites import IS_COLLECTIVE, CallSites
from commtrace.analysis.problems.waits import patience_ns
from commtrace.tables.schema import Tables

# The calls on either side of an oddity show the ranks' habits, and so which of them strayed.
_CONTEXT_CALLS, _FEWEST_CONTEXT_CALLS_A_RANK = 16_000, 64
# For each sort of oddity. A job that has more is told about the earliest.
_MOST_CONTEXTS, _MOST_ODDITIES = 4, 256
_MOST_LONE_SENDS = 10_000

_IS_OWN = ~pl.col("_margin")
_IS_PENDING = pl.col("status").eq_missing("pending")


class Excerpt:
    """Takes joined parts, oldest first. `with_ending` then gives the tables to diagnose."""

    def __init__(self) -> None:
        self._pieces: list[Tables] = []
        self._seen: set[Hashable] = set()
        self._oddities: Counter[str] = Counter()
        self._contexts: Counter[str] = Counter()
        self._lone_sends = 0
        self._handles: list[pl.DataFrame] = []
        self._notes: dict[str, None] = {}
        self.calls = 0  # in all the parts

    def add(self, part: Tables) -> None:
        calls = part.collectives.with_row_index("row")
        own, count = calls.lazy().filter(_IS_OWN), int((~calls["_margin"]).sum())
        self.calls += count
        # A part in which some rank shares no call has a note on its clock that the run does not deserve.
        if not part.ranks["clock_uncertainty_ns"].has_nulls():
            self._notes |= dict.fromkeys(part.notes)
        if not count:
            return
        handles = own.filter(is_dropped(part)).group_by("rank", "source", "op")
        self._handles.append(handles.agg(pl.min("id", "row"), _handles=pl.len()).collect())
        lone_sends = _lone_sends(part, calls).head(_MOST_LONE_SENDS - self._lone_sends)
        self._lone_sends += len(lone_sends)
        wanted = self._around_oddities(part, calls)
        for rows in (
            self._handles[-1]["row"],
            lone_sends,
            own.filter(IS_COLLECTIVE).group_by("rank", "group").agg(pl.max("row")).collect()["row"],
            *(own.filter(is_there).select("row").collect()["row"] for is_there in changed_reductions(part)),
        ):
            wanted[rows.to_numpy()] = True
        wanted |= _longest_waits(part, calls)
        # A call may end before the job's last calls are read. If it does not, it is among those.
        is_pending = calls.select(_IS_PENDING & ~pl.col("_abandoned").fill_null(False)).to_series().to_numpy()
        self._pieces.append(_narrowed(part, _with_peers(calls, wanted) & ~_with_peers(calls, is_pending)))

    def with_ending(self, ending: Tables, is_complete: bool) -> Tables:
        """`ending` has each rank's last and unfinished calls. `is_complete`: every part was added."""
        if ending.part is None:
            return ending  # it is the whole run
        pieces = [*self._pieces, _narrowed(ending, np.ones(ending.collectives.height, bool))]
        calls = pl.concat(
            piece.collectives.with_columns(
                # Tagged messages have no `match_id`, and go by the call of their lower rank.
                pl.when(pl.col("_match").is_not_null()).then(
                    pl.struct("match_id", "rank", "id").first().over("_match").alias("_name")
                )
            )
            for piece in pieces
        )
        calls = _once(calls).with_columns(_match=_match_numbers()).drop("_name")
        if self._handles:
            lines = pl.concat(self._handles).group_by("rank", "source", "op")
            counts = lines.agg(pl.min("id"), pl.sum("_handles")).select("rank", "id", "_handles")
            calls = calls.join(counts, ["rank", "id"], "left", maintain_order="left")
        return replace(
            ending,
            notes=tuple(self._notes) or ending.notes,
            collectives=calls,
            redistributions=_once(pl.concat(piece.redistributions for piece in pieces)),
            replays=_once(pl.concat(piece.replays for piece in pieces)),
            ranks=ending.ranks.with_columns(pl.col("_calls_before") * (not is_complete)),
        )

    def _around_oddities(self, part: Tables, calls: pl.DataFrame) -> Flags:
        """The first call of each new oddity, and for the earliest ones, the calls near them."""
        wanted = np.zeros(calls.height, bool)
        near = wanted.copy()
        for sort, firsts in _oddities(part, calls):
            for row, time, *identity in firsts.sort("issue_ns").iter_rows():
                if (sort, *identity) in self._seen or self._oddities[sort] == _MOST_ODDITIES:
                    continue
                self._seen.add((sort, *identity))
                self._oddities[sort] += 1
                wanted[row] = True
                if not near[row] and self._contexts[sort] < _MOST_CONTEXTS:
                    self._contexts[sort] += 1
                    near |= _near(calls, time or 0, 0.5)
                    wanted |= _near(calls, time or 0, 1)
        return wanted


def _oddities(part: Tables, calls: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    """By sort: the `row` and `issue_ns` of the first call with each oddity, and what tells those apart."""

    def firsts(matches: pl.DataFrame, *identity: str) -> pl.DataFrame:
        rows = calls.select("row", "issue_ns", "group", "_match", "_margin", done=IS_DONE)
        rows = rows.join(matches, "_match").with_columns(pl.all("done").over("_match")).filter(_IS_OWN)
        return rows.sort("issue_ns").unique(identity, keep="first").select("row", "issue_ns", *identity)

    disagreeing = pl.Series("_match", mismatched(part, CallDescriber(part)), pl.Int64)
    yield "mismatch", firsts(disagreeing.to_frame(), "group", "done")
    yield "mixture", firsts(mixtures(part.collectives, CallSites(part)), "group", "low", "high")
    # A rank that skips a call which all make from one line shows only in that its steps run ahead.
    offsets = (
        calls.lazy()
        .filter(IS_COLLECTIVE)
        .group_by("_match")
        .agg(pl.first("group"), pl.len(), offset=pl.max("step") - pl.min("step"))
        .filter(pl.col("len") == pl.max("len").over("group"))
        .sort("_match")
        .filter(pl.col("offset").diff().over("group") != 0)
    )
    yield "slip", firsts(offsets.select("_match").collect(), "group")


def _near(calls: pl.DataFrame, time: int, share: float) -> Flags:
    ranks = by_rank(calls.select("rank", "row", "issue_ns"))
    reach = int(share * max(_CONTEXT_CALLS // len(ranks), _FEWEST_CONTEXT_CALLS_A_RANK))
    near = np.zeros(calls.height, bool)
    for own in ranks.values():
        middle = int((own["issue_ns"] < time).sum())
        near[own["row"].to_numpy()[max(middle - reach, 0) : middle + reach]] = True
    return near


def _lone_sends(part: Tables, calls: pl.DataFrame) -> pl.Series:
    """The rows of sends without a receive, to a rank whose journal would show one."""
    receivers = part.ranks.filter(state="closed", dropped_collectives=0)["rank"]
    sends = calls.lazy().filter(_IS_OWN, is_op("send"), pl.col("peer").is_in(receivers.implode()))
    received = calls.lazy().filter(is_op("recv")).select("_match")
    return sends.select("row", "_match").drop_nulls().join(received, "_match", "anti").collect()["row"]


def _longest_waits(part: Tables, calls: pl.DataFrame) -> Flags:
    """Each line's longest call, and the calls around its longest pause. They excuse such a wait later."""
    least = min(map(patience_ns, part.ranks["stall_after_ns"]), default=0) / 2
    pause = pl.col("issue_ns").shift(-1) - pl.coalesce("done_ns", "issue_ns")
    longest = []
    for time in (pl.col("done_ns") - pl.col("start_ns"), pl.when(pl.col("id").diff(-1) == -1).then(pause)):
        long = calls.select("row", "source", "op", "group", time=time).filter(pl.col("time") > least)
        rows = long.sort("time").unique(["source", "op", "group"], keep="last")["row"]
        longest.append(_with_peers(calls, np.isin(np.arange(calls.height), rows.to_numpy())))
    return longest[0] | longest[1] | np.roll(longest[1], 1)


def _with_peers(calls: pl.DataFrame, chosen: Flags) -> Flags:
    matches = integers(calls["_match"], -1)
    is_chosen = np.zeros(match_count(calls) + 1, bool)
    is_chosen[matches[chosen]] = True
    return np.where(matches < 0, chosen, is_chosen[matches])


def _narrowed(part: Tables, wanted: Flags) -> Tables:
    """The wanted calls, with what caused them. Those in the margin stay only if all their peers are there."""
    calls = part.collectives
    matches = integers(calls["_match"], -1) + 1
    is_full = (np.bincount(matches)[matches] == integers(calls.select(group_size(part.groups))[:, 0], 0)) & (
        matches > 0
    )
    calls = calls.filter(wanted & (is_full | _with_peers(calls, ~calls["_margin"].to_numpy())))

    def causes(table: pl.DataFrame, column: str) -> pl.DataFrame:
        return table.join(calls.select("rank", id=column), ["rank", "id"], "semi")

    last = part.redistributions.group_by("rank").tail(1).select(part.redistributions.columns)
    return Tables(
        part.world_size,
        calls,
        pl.concat([causes(part.redistributions, "redistribution_id"), last]),
        replays=causes(part.replays, "replay_id"),
    )


def _once(table: pl.DataFrame) -> pl.DataFrame:
    """Each record as it was last read."""
    return table.unique(["rank", "id"], keep="last").sort("rank", "id")


def _match_numbers() -> pl.Expr:
    """Dense, and rising with position in a group as `match_id` does."""
    name = pl.col("_name").struct
    unnamed = (pl.when(name.field("match_id").is_null()).then(name.field(each)) for each in ("rank", "id"))
    numbers = pl.struct(name.field("match_id"), *unnamed).rank("dense").cast(pl.Int64) - 1
    return pl.when(pl.col("_match").is_not_null()).then(numbers)
