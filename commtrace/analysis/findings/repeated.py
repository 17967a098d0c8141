"""The same unchanged tensor, redistributed the same way more than once in a step."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from commtrace.analysis.calls import batches, on_backend
from commtrace.analysis.findings.rank_trace import (
    IS_FREE,
    IS_OWN_REDISTRIBUTION,
    Doubt,
    Finding,
    RankTrace,
    combined,
    commonest,
    lines_of,
    some_of,
    split,
    tensor_of,
)
from commtrace.analysis.totals.sums import rows_of_rank
from commtrace.tables.schema import Tables

# The tracer hashes all of an input up to this size, and samples of a larger one.
_HASHED_WHOLE = 1024

_IS_REPEAT = pl.col("is_repeat")
_IN_OPTIMIZER = pl.col("phase").eq_missing("optimizer")
# A recomputation that repeats its forward pass is another rule's.
_REQUEST = ("step", "input_id", "src", "dst", "mesh", "dtype", pl.col("phase").eq_missing("recompute"))

_REDUCE_GRADIENTS = (
    "Redistribute each gradient once, after backward and before the optimizer's step: "
    "`for p in model.parameters(): p.grad = p.grad.redistribute(placements=p.placements)`, "
    "skipping those whose gradient is no DTensor."
)


def survey(tables: Tables) -> pl.Series:
    """For every call, whether it begins a redistribution that repeats an earlier one, on all its ranks."""
    calls = tables.collectives
    repeats = pl.repeat(False, calls.height, eager=True).alias("is_repeat")
    if tables.redistributions["input_id"].null_count() == tables.redistributions.height:
        return repeats
    is_fake = on_backend(tables.groups, "fake")
    found, fresh, changed, crossed, offset = [], [], [], [], 0
    for batch in batches(calls):
        ranks = batch["rank"]
        uses = _uses(batch, rows_of_rank(tables.redistributions, ranks[0], ranks[-1]), is_fake)
        found.append(uses.filter("unchanged").select(pl.col("row") + offset, "_match", "place", "sites"))
        fresh.append(uses.filter(~pl.col("unchanged"))["_match"].unique())
        changed.append(uses.filter("seen", ~pl.col("unchanged"))["place"].unique())
        crossed.append(uses.filter("seen", "overwritten")["sites"].drop_nulls().unique())
        offset += batch.height
    # One rank's shard can stay as it was while another's changes, in its own group or in a parallel one.
    confirmed = pl.concat(found).filter(
        ~pl.col("_match").is_in(pl.concat(fresh).unique().implode()).fill_null(False),
        ~pl.col("place").is_in(pl.concat(changed).unique().implode()),
        # Two lines cannot share a result if the tensor ever changes between them, in whichever step.
        ~pl.col("sites").is_in(pl.concat(crossed).unique().implode()).fill_null(False),
    )
    return repeats.scatter(confirmed["row"], True)


def _uses(calls: pl.DataFrame, redistributions: pl.DataFrame, is_fake: pl.Expr) -> pl.DataFrame:
    """The first call of each redistribution: whether its request was `seen` before, and is `unchanged`."""
    # Optimizers and in-place collectives bump no version. Without a digest, any of them may have run
    # once the phase has changed, or the user has called a collective.
    phase, by_user = pl.col("phase").to_physical(), pl.col("cause").eq_missing("user")
    stretch = (phase.ne_missing(phase.shift()) | by_user).cum_sum()
    rank = pl.col("rank").cast(pl.Int64) * (1 << 40)
    calls = calls.with_row_index("row").select(
        "row",
        "rank",
        "_match",
        "in_bytes",
        "op",
        site=combined("stack", "module"),
        place=combined("source", "module", "mesh_dim", "seq"),
        stretch=stretch,
        # These leave a tensor's bytes as they were, where real ones would not.
        faked=(by_user & is_fake).cum_sum(),
        key=rank + pl.col("redistribution_id"),
    )
    inputs = redistributions.select(
        "input_id",
        "input_version",
        "_input_digest",
        request=combined("rank", *_REQUEST),
        # Such as spmd_types' all-to-all from V to V, whose result depends on splits that are not recorded.
        is_exchange=pl.col("src") == pl.col("dst"),
        key=rank + pl.col("id"),
    )
    # Ids rise with time, so a search and a sort are several times as fast as a join and a window.
    calls = calls.drop_nulls("key").filter(pl.col("key").diff().ne_missing(0))
    if inputs.is_empty():
        calls = calls.clear()
    rows = np.searchsorted(inputs["key"].to_numpy(), calls["key"].to_numpy()).clip(max=inputs.height - 1)
    uses = calls.hstack(inputs.rename({"key": "found"})[rows])
    uses = uses.filter(pl.col("key") == pl.col("found"), ~pl.col("is_exchange"))
    # From V to R is a gather or a sum.
    uses = uses.with_columns(request=combined("request", "op"))
    by_request = uses.select(rank + pl.col("input_id") * (1 << 16) + pl.col("request") % 65_521).to_series()
    uses = uses[np.argsort(by_request.fill_null(0).to_numpy(), kind="stable")]

    has_digest = pl.col("_input_digest").is_not_null()
    is_watched = pl.col("input_version").is_not_null() | (has_digest & (pl.col("in_bytes") <= _HASHED_WHOLE))
    state = combined("input_version", "_input_digest", "faked", pl.when(~has_digest).then("stretch"))
    seen = pl.col("input_id").is_not_null() & pl.col("request").eq_missing(pl.col("request").shift())
    unchanged = seen & is_watched.fill_null(False) & state.eq_missing(state.shift())
    content, site = combined("input_version", "_input_digest"), pl.col("site")
    return uses.select(
        "row",
        "_match",
        "place",
        seen=seen,
        unchanged=unchanged,
        overwritten=content != content.shift(),
        sites=pl.when(site != site.shift()).then(combined(site.shift(), site)),
    )


def find(trace: RankTrace) -> Iterator[Finding]:
    if not trace.calls["is_repeat"].any():
        return
    is_eligible = IS_OWN_REDISTRIBUTION | pl.col("cause_detail").eq_missing("gradient clipping")
    begins = ~_IS_REPEAT & pl.col("redistribution_id").is_first_distinct()
    calls = (
        trace.calls.drop_nulls("input_id")
        .with_columns(request=combined(*_REQUEST, pl.first("op").over("redistribution_id")), begins=begins)
        .with_columns(streak=combined("request", pl.col("begins").cum_sum().over("request")))
        .with_columns(varies=_varies())
        .filter(IS_FREE, is_eligible)
        .with_columns(is_repeat=pl.col("redistribution_id") != pl.first("redistribution_id").over("streak"))
        .filter(_IS_REPEAT.any().over("streak"))
        .with_columns(
            line=pl.col("source").filter(_IS_REPEAT).first().over("streak"),
            in_optimizer=_IN_OPTIMIZER.any().over("streak"),
        )
    )
    for alike in split(calls, "line", "in_optimizer"):
        yield _finding(trace, alike)


def _varies() -> pl.Expr:
    """Whether the call's line does not always repeat: it also meets the tensor changed, or another one."""
    is_alone = ~_IS_REPEAT.any().over("streak")
    return (is_alone | (pl.n_unique("streak").over("request") > 1)).any().over("stack", "module", "phase")


def _finding(trace: RankTrace, calls: pl.DataFrame) -> Finding:
    call = commonest(calls.filter(_IS_REPEAT, pl.col("source").eq_missing(pl.col("line"))), "src", "dst")
    times = calls.group_by("streak").agg(times=pl.n_unique("redistribution_id"))["times"].sort()
    often = f"{times[-1]:,} times" if times[0] == times[-1] else f"up to {times[-1]:,} times"
    of_gradients = call["in_optimizer"] and call["kind"] == "implicit" and "P" in call["src"]
    # Reducing gradients before the step gives the same update, whatever the optimizer then does with them.
    doubt = None if of_gradients else _doubt(trace, calls.filter(_IS_REPEAT))
    move = f"{call['src']} -> {call['dst']}"
    if of_gradients:
        message = f"The optimizer reduces the same unchanged gradient {often} a step ({move})"
        fix = _REDUCE_GRADIENTS
    else:
        subject = "The same tensor" if doubt else "The same unchanged tensor"
        message = f"{subject}, {tensor_of(call)}, is redistributed {move} {often}"
        fix = f"Redistribute it to {call['dst']} once and reuse the result, or a clone to change in place."
    if operators := calls["aten_op"].drop_nulls().unique(maintain_order=True).to_list():
        message += f", forced by {some_of(operators)}"
    if len(lines := lines_of(calls["source"])) > 1:
        message += f", at {some_of(lines)}"
    kind = "repeated_redistribution"
    return trace.finding(
        kind, calls, message + ".", fix, doubt=doubt, removed=_IS_REPEAT, at=call, variant=of_gradients
    )


def _doubt(trace: RankTrace, repeats: pl.DataFrame) -> Doubt | None:
    """What the trace could not rule out."""
    tables = trace.tables
    unseen = []
    if repeats["device"].ne_missing("cpu").any():
        unseen.append("through `.data`, a foreach operator or an optimizer")
    elif (repeats["in_bytes"] > _HASHED_WHOLE).any():
        unseen.append("in a few elements through `.data` or a foreach operator")
    if tables.ranks.height < (tables.world_size or 0):
        unseen.append("on a rank that was not traced")
    checks = [f"it is not changed in between {', or '.join(unseen)}, which would not show"] if unseen else []
    if repeats["varies"].any():
        checks.append("you can tell these calls from the line's others, which need a fresh result")
    return Doubt("Is it unchanged in between?", ", and that ".join(checks)) if checks else None
