"""Where in the program each call comes from, as numbers that are equal on ranks that do the same thing."""

import os
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from commtrace.analysis.calls import IS_POINT_TO_POINT, IS_ROOT, Ints, batches, by_rank, integers, is_op
from commtrace.analysis.problems.problem import Call
from commtrace.tables.schema import FRAME_SEPARATOR, Tables

IS_COLLECTIVE = pl.col("_match").is_not_null() & ~is_op("send", "recv", "custom")
_IS_ROOTED = is_op("broadcast", "reduce", "gather", "scatter")
_STACK = pl.coalesce("stack", "source")
# These pair their calls by what they move, from whichever line they are set off.
_LIBRARIES = ("ddp", "fsdp", "zero", "pipeline", "setup")
_BY_SIDE = -1  # stands for a line that only the root calls, or only the others


def own_frames(calls: list[Call]) -> list[list[str]]:
    """Each call's stack inwards from the frame at which they part. All are empty if they never do."""
    texts = (call["stack"] or call["source"] or "" for call in calls)
    stacks = [list(filter(None, text.split(FRAME_SEPARATOR)))[::-1] for text in texts]
    levels = zip(*map(without_folders, stacks), strict=False)
    shared = next((depth for depth, frames in enumerate(levels) if len(set(frames)) > 1), None)
    return [[] if shared is None else stack[shared:] for stack in stacks]


def without_folders(frames: list[str]) -> tuple[str, ...]:
    """Hosts may keep the same code in different folders."""
    return tuple(map(os.path.basename, frames))


@dataclass(frozen=True)
class Program:
    """One rank's calls in order."""

    rank: int
    calls: pl.DataFrame
    site: Ints
    purpose: Ints  # 0 where any call would do as its counterpart
    step: Ints
    match: Ints  # -1 for all but matched collectives

    @cached_property
    def sites(self) -> set[int]:
        return set(np.unique(self.site).tolist())

    def is_unbroken(self, index: int) -> bool:
        """Whether it has every call that the rank made before that one."""
        return not index or self.calls["id"][index - 1] == index - 1

    def call(self, index: int) -> Call:
        return self.calls.row(index, named=True)

    def index_of(self, call: Call) -> int:
        return int(np.searchsorted(self.calls["id"].to_numpy(), call["id"]))


class CallSites:
    """Expressions over `collectives`.

    `site` is the operation, the user's stack and the module. `purpose` is what the members of a call should
    have in common: the site, or for a library's call what it moves. It is null where that is unknown.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._programs: dict[int, Program] = {}
        stack = self._stack_numbers()
        # `if rank == src: broadcast(...) else: broadcast(...)` is one call.
        if one_sided := self._one_sided(stack):
            stack = pl.when(_IS_ROOTED & stack.is_in(one_sided)).then(_BY_SIDE).otherwise(stack)
        op, cause, detail, module = (
            pl.col(name).to_physical() for name in ("op", "cause", "cause_detail", "module")
        )
        is_ddp = pl.col("cause").eq_missing("ddp")
        is_library = pl.any_horizontal(pl.col("cause").eq_missing(name) for name in _LIBRARIES)
        # A bucket's module is whichever had its gradient last.
        what = [op, cause, pl.when(is_ddp).then(detail).when(stack.ne_missing(_BY_SIDE)).then(module)]
        self.site = _hashed(stack, *what)
        # Under Join, a rank that has run out of data stands in for whatever the others call.
        is_known = (is_library | stack.is_not_null()) & pl.col("cause_detail").ne_missing("join")
        self.purpose = pl.when(is_known).then(_hashed(pl.when(~is_library).then(stack), *what))

    def program(self, rank: int) -> Program:
        if rank not in self._programs:
            calls = self._calls.get(rank, self._tables.collectives.clear())
            columns = calls.lazy().select(
                site=self.site,
                purpose=self.purpose,
                step="step",
                match=pl.when(IS_COLLECTIVE).then("_match"),
            )
            site, purpose, step, match = columns.collect()
            numbers = integers(site, 0), integers(purpose, 0), integers(step, 0), integers(match, -1)
            self._programs[rank] = Program(rank, calls, *numbers)
        return self._programs[rank]

    @cached_property
    def roles(self) -> dict[int, int]:
        """A number for each stage of a pipeline, told by the sends and receives that its ranks repeat."""
        parts = (
            batch.lazy()
            .filter(IS_POINT_TO_POINT)
            .group_by("rank", "stage", "phase", site=self.site)
            .len()
            .filter(pl.col("len") > 1)
            .group_by("rank")
            .agg(role=pl.struct("stage", "phase", "site").hash().bitwise_xor())
            .collect()
            for batch in batches(self._tables.collectives)
        )
        return dict(pl.concat(parts).iter_rows())

    def twin(self, rank: int) -> int | None:
        """Another rank of its stage. Until messages have repeated, the first one has to tell."""
        for marks in (self.roles, self._first_messages):
            for other, mark in marks.items():
                if other != rank and mark == marks.get(rank):
                    return other
        return None

    @cached_property
    def _first_messages(self) -> dict[int, int]:
        parts = (
            batch.lazy()
            .filter(IS_POINT_TO_POINT & (pl.col("id").min().over("rank") == 0))
            .group_by("rank", maintain_order=True)
            .agg(pl.struct("stage", site=self.site).hash().first())
            .collect()
            for batch in batches(self._tables.collectives)
        )
        return dict(pl.concat(parts).iter_rows())

    @cached_property
    def _calls(self) -> dict[int, pl.DataFrame]:
        return by_rank(self._tables.collectives)

    def _stack_numbers(self) -> pl.Expr:
        parts = (batch.select(_STACK.unique()) for batch in batches(self._tables.collectives))
        stacks = pl.concat(parts).to_series().unique().drop_nulls()
        codes = stacks.to_physical().to_numpy()
        table = np.zeros(int(codes.max(initial=0)) + 1, np.int64)
        # A hash is the same in every part of a run.
        table[codes] = [hash(without_folders(stack.split(FRAME_SEPARATOR))) for stack in stacks]
        return pl.lit(pl.Series(table)).gather(_STACK.to_physical())

    def _one_sided(self, stack: pl.Expr) -> list[int]:
        parts = (
            batch.lazy().filter(_IS_ROOTED).select(stack=stack, is_root=IS_ROOT).unique().collect()
            for batch in batches(self._tables.collectives)
        )
        return pl.concat(parts).unique().drop_nulls().unique("stack", keep="none")["stack"].to_list()


def _hashed(*numbers: pl.Expr) -> pl.Expr:
    """Positive, and small enough to compare with the bounds of an integer."""
    fields = (number.alias(str(place)) for place, number in enumerate(numbers))
    return (pl.struct(*fields).hash() // 8 + 1).cast(pl.Int64)
