"""A redistribution whose result is at once sharded again."""

import re
from collections.abc import Iterator

import polars as pl

from commtrace.analysis.findings.rank_trace import (
    IS_FREE,
    IS_OWN_REDISTRIBUTION,
    IS_REPLAYED,
    Doubt,
    Finding,
    RankTrace,
    among,
    forced_by,
    lines_of,
    split,
    tensor_of,
)

# Longer than this between the two, every time, and something probably used the result.
_LONGEST_PAUSE_NS = 20_000_000

_IN_BACKWARD = pl.col("phase").eq_missing("backward")
_NEXT = ("id", "dst", "kind", "aten_op", "arg_index", "source", "start_ns", "input_version")
_DIRECT_WAYS = {"P": "reduce_scatter", "S": "all_to_all"}  # to a shard, from this placement
_DOUBT = Doubt(
    "Is the tensor unused in between?",
    "no local operator reads or changes the result of the first redistribution, on any rank",
)


def find(trace: RankTrace) -> Iterator[Finding]:
    if trace.redistributions.is_empty():
        return
    trips = _trips(trace)
    # The way back communicates too, when it leads from one sharding to another.
    legs = pl.concat([trips.with_columns(leg=pl.col(name)) for name in ("id", "next_id")]).drop("id")
    legs = trace.calls.filter(IS_FREE).join(
        legs.unique("leg", keep="first"), left_on="redistribution_id", right_on="leg", maintain_order="left"
    )
    for calls in split(legs, "way", "lines"):
        forward = calls.filter(~_IN_BACKWARD)
        # One in backward alone mirrors nothing that the user could take out.
        if not (forward.is_empty() or _is_leisurely(forward) or _goes_otherwise(trace, forward)):
            yield _finding(trace, calls, forward.row(0, named=True))


def _trips(trace: RankTrace) -> pl.DataFrame:
    """A row for each redistribution whose result goes straight into another, the `next_`."""
    moves = trace.redistributions.filter(IS_OWN_REDISTRIBUTION, pl.col("src") != pl.col("dst"))
    uses = moves.drop_nulls("input_id").filter(pl.col("dst").n_unique().over("input_id") == 1)
    uses = uses.unique("input_id", keep="first").select(
        "mesh", "step", "phase", pl.col(_NEXT).name.prefix("next_"), output_id="input_id"
    )
    communication = (
        trace.calls.with_columns(
            following_ns=pl.col("issue_ns").shift(-1),
            # That of the next call in the same replay. A direct one could be anywhere, and gets -1.
            following_id=pl.when(pl.col("replay_id").diff(-1) == 0).then(
                pl.col("redistribution_id").shift(-1).fill_null(-1)
            ),
        )
        .group_by(pl.col("redistribution_id").alias("id"))
        .agg(IS_FREE.all(), pl.last("op", "reduce_op", "size", "following_ns", "following_id"))
    )
    trips = (
        moves.drop_nulls("output_id")
        .join(communication.filter(IS_FREE), on="id")
        .join(uses, on=["output_id", "mesh", "step", "phase"], nulls_equal=True)
        .filter(_is_untouched(), _is_next())
    )
    layouts = trips.select("src", "dst", "next_dst").unique()
    ways = pl.Series("way", [_way(*row) for row in layouts.iter_rows()], pl.String)
    ends = [pl.col(name).cast(pl.String).fill_null("") for name in ("source", "next_source")]
    return (
        trips.join(layouts.with_columns(ways).drop_nulls(), on=layouts.columns, maintain_order="left")
        .with_columns(
            lines=pl.when(_IN_BACKWARD).then(pl.concat_str(ends[::-1])).otherwise(pl.concat_str(ends)),
            pause_ns=pl.when(~IS_REPLAYED).then(pl.col("next_start_ns") - pl.col("end_ns")),
        )
        .select("id", "way", "lines", "pause_ns", "^next_.*$")
    )


def _is_next() -> pl.Expr:
    """Whether no collective came between the two. A replay keeps their order, and not their times."""
    by_time = pl.col("following_ns") >= pl.col("next_start_ns")
    return (
        pl.when(IS_REPLAYED)
        .then(pl.col("following_id") >= pl.col("next_id"))
        .otherwise(by_time)
        .fill_null(True)
    )


def _is_untouched() -> pl.Expr:
    """Whether the result's version is one that the collective itself leaves, by its own in-place writes."""
    version = pl.col("next_input_version")
    own_writes = pl.when(pl.col("src").cast(pl.String).str.contains("avg")).then(2).otherwise(1)
    return (
        pl.when(pl.col("op") == "all_reduce")
        .then(version <= own_writes)
        .otherwise((version == 0) | (version == pl.col("size")))
        .fill_null(True)
    )


def _way(src: str, middle: str, dst: str) -> str | None:
    """What could replace the two, if the same thing could on every mesh dimension that the first changes."""
    # spmd_types' V does not say how the ranks' tensors make up a whole, so nothing is known to undo it.
    if "[V]" in (src, middle, dst):
        return None
    if dst == src:
        return "nothing"
    ways = set()
    layouts = (re.findall(r"\w+(?:\([^)]*\))?", text) for text in (src, middle, dst))
    for before, between, after in zip(*layouts, strict=False):
        if before == between == after:
            continue
        if between not in ("R", "I") or not after.startswith("S("):
            return None
        ways.add(_DIRECT_WAYS.get(before.partition("(")[0]) if before != after else None)
    return ways.pop() if len(ways) == 1 else None


def _is_leisurely(calls: pl.DataFrame) -> bool:
    # The first time, an operator spends long on choosing its placements.
    is_telling = calls["next_kind"][0] == "explicit" or calls["redistribution_id"].n_unique() > 1
    return is_telling and calls.select(pl.min("pause_ns") > _LONGEST_PAUSE_NS).item()


def _goes_otherwise(trace: RankTrace, calls: pl.DataFrame) -> bool:
    """Whether, in some step or on some rank, the first leg's result is changed, kept or sent elsewhere."""
    calls = calls.filter(pl.col("redistribution_id") != pl.col("next_id"))
    moves = trace.tables.redistributions.lazy()
    site = "stack", "module", "phase", "src", "dst"
    uses = moves.select("rank", pl.col("dst", "input_version").name.prefix("next_"), output_id="input_id")
    fates = (
        moves.filter(among(calls, "src"), among(calls, "dst"))
        .join(calls.lazy().select(site), on=site, how="semi", nulls_equal=True)
        .join(uses, on=["rank", "output_id"], how="left")
        .select("next_dst", "next_input_version")
        .unique()
        .collect()
    )
    return not fates.join(calls, on=fates.columns, how="anti", nulls_equal=True).is_empty()


def _finding(trace: RankTrace, calls: pl.DataFrame, call: dict) -> Finding:
    src, dst, way = call["src"], call["next_dst"], call["way"]
    message = f"{tensor_of(call)} is redistributed {src} -> {call['dst']}, and at once to {dst}"
    if call["next_kind"] == "implicit":
        message += " as " + forced_by({name: call[f"next_{name}"] for name in ("aten_op", "arg_index")})
    if call["next_source"] not in (None, call["source"]):
        message += f" at {lines_of(pl.Series([call['next_source']]))[0]}"
    direct = f"Redistribute {src} -> {dst} directly"
    spared = 1 - 1 / pl.col("size")
    savings: dict = {"removed": True}
    if way == "nothing":
        message += ", where it began."
        fix = f"Leave it as {src}, and drop the redistribution."
    elif way == "reduce_scatter":
        message += ": an all-reduce where a reduce-scatter would do."
        fix = f"{direct}, which moves half the data."
        savings = {"bytes_share": spared, "time_share": 0.5}
    else:
        message += ": a gather where an all-to-all would do."
        on_cpu = call["device"] == "cpu"
        fix = f"{direct}." + " On a GPU that moves less; on the CPU DTensor gathers either way." * on_cpu
        savings = {} if on_cpu else {"bytes_share": spared, "time_share": spared}
    return trace.finding(
        "round_trip", calls, f"A round trip: {message}", fix, doubt=_DOUBT, at=call, variant=way, **savings
    )
