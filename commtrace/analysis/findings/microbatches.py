"""Gradients that DDP or FSDP reduces after every microbatch, where once a step would do."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from commtrace.analysis.findings.frameworks import driver_of
from commtrace.analysis.findings.rank_trace import (
    IN_GRADIENT_HOOK,
    IS_FREE,
    Doubt,
    Finding,
    RankTrace,
    among,
    combined,
    has_text,
    is_work_of,
    split,
)

_NO_SYNC = (
    "Run every microbatch but the step's last inside `with model.no_sync():`. It must enclose the forward "
    "pass as well as backward, or it does nothing."
)
_FIXES = {
    "ddp": _NO_SYNC,
    "fsdp1": "Run every microbatch but the step's last inside `with model.no_sync():`.",
    "fsdp2": "Call `model.set_requires_gradient_sync(is_last_microbatch)` before each microbatch.",
}
_FIXES_BY_DRIVER = {
    "transformers": "Turn off `sync_each_batch` in `accelerator_config`'s `gradient_accumulation_kwargs`",
    "accelerate": (
        "Give `Accelerator` your `gradient_accumulation_steps`, without `sync_each_batch`, and run each "
        "microbatch inside `with accelerator.accumulate(model):`"
    ),
    "fabric": (
        "Run each microbatch's forward and backward inside "
        "`with fabric.no_backward_sync(model, enabled=not is_last_microbatch):`"
    ),
    "lightning": "Let `Trainer(accumulate_grad_batches=...)` accumulate, with automatic optimization",
}
# A trace shows none of that, and SAM, L-BFGS and optimizers that take turns look just like microbatches.
_ONE_UPDATE = "the gradients are not read, clipped, cleared or applied between these backward passes"
_MAYBE_UPDATES = Doubt("Are these the microbatches of one update?", _ONE_UPDATE)
_MAYBE_TOO_LARGE = Doubt(
    "Is there memory to keep them unsharded until the last?",
    f"each rank has room for the whole model's gradients, and that {_ONE_UPDATE}",
)

_IS_BUCKET = pl.col("cause").eq_missing("ddp") & pl.col("phase").eq_missing("backward")
_IS_REDUCTION = is_work_of("fsdp", "gradient reduction") | (
    _IS_BUCKET
    & (pl.col("cause_detail").is_null() | has_text("cause_detail", "^bucket |^gradient reduction$"))
)
_IS_EXTRA = pl.col("is_extra")


def find(trace: RankTrace) -> Iterator[Finding]:
    # A step that never ended may hold any number of updates.
    reductions = trace.calls.filter(_IS_REDUCTION, pl.col("step") < trace.steps_ended)
    for calls in split(reductions, "cause"):
        passes = _passes(calls)
        is_ddp = calls["cause"][0] == "ddp"
        passes = _of_ddp(trace, passes) if is_ddp else _of_fsdp(trace, passes)
        passes = passes.filter(_IS_EXTRA.any().over("step", "model"))
        if not passes.is_empty() and (trace.steps_ended == 1 or passes.select(trace.in_most_steps()).item()):
            calls = passes.select("is_extra", id="ids").explode("id").join(calls, on="id").sort("id")
            if is_ddp:
                calls = pl.concat([calls, _ddp_companions(trace, passes)], how="diagonal")
            if (calls := calls.filter(IS_FREE))["is_extra"].any():
                yield _finding(trace, calls, passes)


def _passes(reductions: pl.DataFrame) -> pl.DataFrame:
    """A row for each backward pass. DDP regroups its buckets, so a `model` is known by its total size."""
    unit = combined("module", "op", "group", "bytes")
    begins = pl.coalesce(
        (pl.col("bucket") == 0) & (pl.col("op") == pl.first("op").over("step")),
        unit == unit.first().over("step"),
    )
    return (
        reductions.group_by("step", begins.cum_sum().alias("number"), maintain_order=True)
        .agg(
            ids="id", first=pl.first("id"), last=pl.last("id"), model=pl.sum("bytes"), stack=pl.last("stack")
        )
        .with_columns(is_extra=~pl.struct("step", "model").is_first_distinct())
    )


def _count_models(trace: RankTrace, passes: pl.DataFrame) -> int:
    """Each DDP wrapper starts with one gather, though perhaps before the trace."""
    wrappers = trace.calls.filter(is_work_of("ddp", "start-up"), op="all_gather").height
    return max(wrappers, passes["model"].n_unique())


def _of_ddp(trace: RankTrace, passes: pl.DataFrame) -> pl.DataFrame:
    if (models := _count_models(trace, passes)) == 1:
        return passes
    # Models of one size can take turns, and one can be trained through another, as in a GAN.
    of_one_size = models - passes["model"].n_unique() + 1
    return passes.with_columns(model=combined("model", "stack")).with_columns(
        is_extra=~pl.struct("step", "model").is_first_distinct()
        & (pl.len().over("step", "model") > of_one_size)
    )


def _of_fsdp(trace: RankTrace, passes: pl.DataFrame) -> pl.DataFrame:
    """Steps that reduce everything again after a new forward pass. A module may just be called twice."""
    gathers = trace.calls.filter(cause="fsdp", phase="forward")["id"]
    if not gathers.is_empty():
        before, after = (gathers.search_sorted(passes[end]) for end in ("first", "last"))
        passes = passes.with_columns(is_extra=_IS_EXTRA & (before != after.shift()))
    # With `set_requires_all_reduce`, the last pass differs: the job has chosen what to put off.
    return passes.filter(pl.n_unique("model").over("step") == 1)


def _ddp_companions(trace: RankTrace, passes: pl.DataFrame) -> pl.DataFrame:
    """`no_sync` also skips a pass's search for unused parameters, and the next one's broadcast of buffers."""
    calls = trace.calls.filter(is_work_of("ddp", "buffers", "unused parameters"), among(passes, "step"))
    spans = passes.select("step", "first", "last", "is_extra", next_is_extra=_IS_EXTRA.shift(-1))
    calls = calls.join_asof(spans, left_on="id", right_on="first", by="step", check_sortedness=False)
    is_skipped = pl.when(is_work_of("ddp", "buffers")).then("next_is_extra").otherwise("is_extra")
    return calls.filter(is_skipped).select(*trace.calls.columns, is_extra=True)


def _finding(trace: RankTrace, calls: pl.DataFrame, passes: pl.DataFrame) -> Finding:
    cause = calls["cause"][0]
    times = passes.group_by("step", "model").len()["len"].sort()
    often = f"{times[-1]:,}" if times[0] == times[-1] else f"up to {times[-1]:,}"
    total = pl.col("bytes").cast(pl.Float64).sum()
    traffic = trace.calls.filter("is_chosen", ~pl.col("is_one_off")).select(total).item()
    needless = calls.filter(_IS_EXTRA).select(total).item()
    message = (
        f"{cause.upper()} reduces the gradients {often} times a step, and not only after the last backward "
        f"pass. The extra calls are {needless / max(traffic, needless, 1):.0%} of the traffic."
    )
    if cause == "ddp":
        wrapper, doubt = "ddp", _MAYBE_UPDATES
    else:
        wrapper = "fsdp1" if calls.select(IN_GRADIENT_HOOK.all()).item() else "fsdp2"
        doubt = _MAYBE_TOO_LARGE
    return trace.finding(
        "reduced_every_microbatch",
        calls,
        message,
        _fix(wrapper, driver_of(trace)),
        doubt=doubt,
        removed=_IS_EXTRA,
        at=_call_of_the_model(trace, calls),
        variant=cause,
    )


def _fix(wrapper: str, driver: str | None) -> str:
    # Lightning's own accumulation puts off DDP's reductions only.
    if driver is None or (driver == "lightning" and wrapper != "ddp"):
        return _FIXES[wrapper]
    means = "`set_requires_gradient_sync`" if wrapper == "fsdp2" else "`no_sync`"
    return f"{_FIXES_BY_DRIVER[driver]}, so that {means} is applied for you."


def _call_of_the_model(trace: RankTrace, calls: pl.DataFrame) -> dict[str, Any]:
    """A call whose line is in the training loop, if there is one, and not inside the model."""
    in_forward = trace.calls.filter(is_work_of("ddp", "buffers", "rebuild buckets"), among(calls, "cause"))
    if in_forward["source"].n_unique() == 1:
        return in_forward.row(0, named=True)
    return calls.sort(pl.col("module").cast(pl.String).str.len_chars(), nulls_last=True).row(0, named=True)
