"""What the rules read, and what they return."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import polars as pl

from commtrace.analysis.calls import CALL_START, batches, group_size, on_backend
from commtrace.analysis.totals.sums import CALL_BYTES, rows_of_rank
from commtrace.tables.schema import Tables


def has_text(column: str, pattern: str) -> pl.Expr:
    return pl.col(column).cast(pl.String).str.contains(pattern).fill_null(False)


def has_cause(*causes: str) -> pl.Expr:
    return pl.any_horizontal(pl.col("cause").eq_missing(cause) for cause in causes)


def is_work_of(cause: str, *details: str) -> pl.Expr:
    return has_cause(cause) & pl.any_horizontal(pl.col("cause_detail").eq_missing(each) for each in details)


IS_FREE = pl.col("is_free")
IS_FRAMEWORK = has_cause("accelerate", "deepspeed", "lightning", "megatron", "transformers")
IS_OBJECT, IS_DIRECT = pl.col("is_object"), pl.col("is_direct")
# A framework's call is the user's to change if their line asks for it by name.
_IS_ASKED_FOR = ~has_text("source", "-packages/") & has_text(
    "_code", r"(gather|reduce|broadcast|scatter|all_to_all|barrier|wait_for_everyone)\w*\("
)
IS_OWN_REDISTRIBUTION = has_cause("redistribution") & pl.col("cause_detail").is_null()
# Calls that are part of the model's computation, unlike those that move its parameters and their gradients.
IS_MODELS_OWN = (
    IS_DIRECT
    | IS_OWN_REDISTRIBUTION
    | is_work_of("deepspeed", "tensor-parallel mapping", "sequence parallel", "expert routing")
    | (has_cause("megatron", "transformers") & ~has_text("cause_detail", "^parameter|^gradient|object"))
)
IN_GRADIENT_HOOK = has_text("autograd_node", "AccumulateGrad$")
# The host launches a CUDA graph whole, so its calls have no waits, and no pauses between them.
IS_REPLAYED = pl.col("replay_id").is_not_null()

_OF_REDISTRIBUTION = ("src", "dst", "kind", "aten_op", "arg_index", "mesh", "shape", "input_id")
_NAMED_AT_MOST = 3
# What runs in a smaller share of the steps is periodic, as evaluations and checkpoints are.
_MOST_STEPS = 0.75
_ODD_MULTIPLIER = 0x5851F42D4C957F2D


class Doubt(NamedTuple):
    """What must hold for a fix to be safe, where the trace cannot show it."""

    question: str  # "yes" makes the fix safe
    check: str  # completes "Check that ..."


@dataclass(frozen=True)
class Finding:
    kind: str
    calls: int
    rank: int
    source: str | None
    code: str | None
    message: str
    fix: str
    certain: bool
    ids: pl.Series  # of its calls
    time_shares: pl.Series  # how much of each one's time the fix saves
    calls_saved: int
    bytes_saved: int | None
    time_saved_ns: int | None
    step_share: float | None = None
    variant: Hashable = None  # tells apart the findings of one kind on one line

    def as_row(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("ids", "time_shares", "variant")
        }

    @property
    def key(self) -> Hashable:
        """Equal for findings with one fix."""
        return self.kind, self.source, self.variant

    @property
    def size(self) -> tuple[int, ...]:
        return self.bytes_saved or 0, self.calls_saved, self.calls


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """The certain ones first, and then by the time that they save."""
    return sorted(findings, key=lambda f: (f.certain, f.time_saved_ns or 0, *f.size), reverse=True)


@dataclass(frozen=True)
class RankTrace:
    """One rank of `tables`. Besides their own columns and their redistribution's, its `calls` have:

    - `bytes`, `size` (the group's) and `cost_ns`;
    - `is_object`: part of an object collective, and `is_direct`: any other that the user's code asked for;
    - `is_chosen`: in the chosen steps and times, and `is_free`: that, and in no finding yet;
    - `is_setup`: made only in step 0 of a job that has later steps;
    - `is_one_off`: made only then, or after the last step.
    """

    tables: Tables
    rank: int
    calls: pl.DataFrame
    redistributions: pl.DataFrame
    steps_ended: int  # the number of the step that the rank was left in

    @classmethod
    def of(cls, tables: Tables, rank: int, chosen: pl.Series) -> "RankTrace":
        """`chosen` holds the ids of the calls that the report is about."""
        redistributions = rows_of_rank(tables.redistributions, rank)
        ended = tables.steps.filter("complete", rank=rank)["step"]
        later = ended.filter(ended > 0)
        site, step = ("stack", "source", "op"), pl.col("step")
        has_later = pl.lit(not later.is_empty())
        causes = redistributions.select(*_OF_REDISTRIBUTION, redistribution_id="id")
        calls = rows_of_rank(tables.collectives, rank)
        calls = calls.join(causes, on="redistribution_id", how="left", maintain_order="left").with_columns(
            bytes=CALL_BYTES,
            size=group_size(tables.groups),
            is_object=has_text("cause_detail", "object"),
            is_chosen=pl.col("id").is_in(chosen.implode()),
            is_setup=has_later & step.eq_missing(0).all().over(site),
            is_one_off=has_later & ~step.is_in(later.implode()).any().over(site),
        )
        is_direct = (has_cause("user") | (IS_FRAMEWORK & _IS_ASKED_FOR)) & ~IS_OBJECT
        calls = calls.with_columns(
            cost_ns=_typical_time(tables.groups), is_free="is_chosen", is_direct=is_direct
        )
        return cls(tables, rank, calls, redistributions, max(ended, default=-1) + 1)

    def without(self, ids: pl.Series) -> "RankTrace":
        return replace(self, calls=self.calls.with_columns(IS_FREE & ~pl.col("id").is_in(ids.implode())))

    def in_most_steps(self) -> pl.Expr:
        """Whether some calls recur in nearly every step. Step 0 holds the set-up, so it proves little."""
        # A full journal keeps the steps whose calls it has dropped.
        first, step = max(1, self.calls.select(pl.min("step")).item() or 0), pl.col("step")
        later = step.filter(step.is_between(first, self.steps_ended - 1)).n_unique()
        return (step.n_unique() > 1) & (later >= max(1, _MOST_STEPS * (self.steps_ended - first)))

    def on_every_rank(self, wanted: pl.Expr, *columns: str) -> pl.DataFrame:
        """These columns of the `wanted` calls of the whole run, in which to look for a refutation."""
        return self.tables.collectives.lazy().filter(wanted).select(columns).collect()

    def finding(
        self,
        kind: str,
        calls: pl.DataFrame,
        message: str,
        fix: str,
        *,
        doubt: Doubt | None = None,
        removed: pl.Expr | bool = False,
        bytes_share: pl.Expr | float | None = None,
        time_share: pl.Expr | float | None = None,
        at: dict[str, Any] | None = None,
        variant: Hashable = None,
    ) -> Finding:
        """A finding of `calls`, placed `at` one of them, by default the first.

        The fix does away with the calls that are `removed`, and saves their bytes and time, unless the
        shares say what part of each call's it saves. With a `doubt`, the finding is not certain.
        """
        if doubt:
            message = f"{message} {doubt.question}"
            fix = f"Check that {doubt.check}. If so, {fix[0].lower()}{fix[1:]}"
        calls = calls.with_columns(removed=removed)

        def saved(name: str, share: pl.Expr | float | None) -> pl.Expr:
            amounts = pl.col(name) * (pl.col("removed").cast(pl.Float64) if share is None else share)
            return pl.when(amounts.count() > 0).then(amounts.sum().round().cast(pl.Int64, strict=False))

        savings = calls.select(
            calls_saved=pl.sum("removed"),
            bytes_saved=saved("bytes", bytes_share),
            time_saved_ns=saved("cost_ns", time_share),
        ).row(0, named=True)
        at = at or calls.row(0, named=True)
        where = calls.height, self.rank, at["source"], at["_code"]
        share = pl.col("removed") if time_share is None else time_share
        shares = calls.with_columns(share=share)["share"].cast(pl.Float64).fill_nan(0).fill_null(0).clip(0, 1)
        return Finding(
            kind, *where, message, fix, doubt is None, calls["id"], shares, variant=variant, **savings
        )


def _typical_time(groups: pl.DataFrame) -> pl.Expr:
    """The median for calls of a kind, without waits for late ranks: the next call would inherit those."""
    measured = pl.when("done_exact").then(pl.coalesce("transfer_ns", pl.col("done_ns") - CALL_START))
    time = pl.when(~on_backend(groups, "fake")).then(pl.coalesce(measured, "device_ns", "blocked_ns"))
    return time.median().over("op", "group", "bytes")


def representatives(
    calls: pl.DataFrame, redistributions: pl.DataFrame, ranks: pl.Series, signs: Sequence[pl.Expr]
) -> list[int]:
    """A few of `ranks`, which between them do all that any does, about as often and with the same `signs`."""
    magnitude = (CALL_BYTES + 1).log(4).cast(pl.Int64, strict=False)
    of_calls = combined("op", "cause", "phase", "source", "_abandoned", magnitude, *signs)
    chosen: set[int] = set()
    for table, habit in ((calls, of_calls), (redistributions, combined("src", "dst", "kind", "source"))):
        counts = pl.concat(
            batch.select("rank", habit=habit).group_by("rank", "habit").len() for batch in batches(table)
        ).filter(pl.col("rank").is_in(ranks.implode()))
        alike = counts.group_by("habit", pl.col("len").log(2).floor())
        chosen.update(alike.agg(pl.min("rank"))["rank"])
    return sorted(chosen)


def combined(*columns: str | pl.Expr) -> pl.Expr:
    """A hash of columns of integers, flags and categories. Polars' own takes several times as long."""
    total = pl.lit(0, pl.Int64)
    for column in columns:
        numbers = (pl.col(column) if isinstance(column, str) else column).to_physical().cast(pl.Int64)
        total = total * _ODD_MULTIPLIER + numbers.fill_null(-1)
    return total


def among(calls: pl.DataFrame, column: str) -> pl.Expr:
    """Whether a row's `column` is that of one of `calls`."""
    return pl.col(column).is_in(calls[column].drop_nulls().unique().implode()).fill_null(False)


def split(calls: pl.DataFrame, *keys: str | pl.Expr) -> Iterator[pl.DataFrame]:
    return (part for _, part in calls.group_by(*keys, maintain_order=True))


def commonest(calls: pl.DataFrame, *keys: str) -> dict[str, Any]:
    """The first of the calls that most often agree in `keys`."""
    return calls.row(calls.select(pl.len().over(keys).arg_max()).item(), named=True)


def tensor_of(call: dict[str, Any]) -> str:
    return "a tensor" if call["shape"] is None else f"{call['dtype'] or ''}{call['shape']}"


def forced_by(call: dict[str, Any]) -> str:
    operator = call["aten_op"] or "an operator"
    return operator if call["arg_index"] is None else f"argument {call['arg_index']} of {operator}"


def some_of(names: Sequence[str]) -> str:
    """Such as `a, b and c`, or `a, b, c and 2 more`."""
    names = list(dict.fromkeys(names))
    if len(names) > _NAMED_AT_MOST:
        names[_NAMED_AT_MOST:] = [f"{len(names) - _NAMED_AT_MOST:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def lines_of(sources: pl.Series) -> list[str]:
    """The distinct lines, without their folders."""
    return [source.rpartition("/")[2] for source in sources.drop_nulls().unique(maintain_order=True)]
