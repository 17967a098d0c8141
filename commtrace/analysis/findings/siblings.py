"""Column-parallel projections of one input, such as q, k and v, that each reduce its gradient."""

from collections.abc import Iterator

import polars as pl

from commtrace.analysis.calls import is_op
from commtrace.analysis.findings.pairing import is_mispaired
from commtrace.analysis.findings.rank_trace import (
    IN_GRADIENT_HOOK,
    IS_FREE,
    IS_MODELS_OWN,
    Doubt,
    Finding,
    RankTrace,
    among,
    has_text,
    some_of,
    split,
)

_DOUBT = Doubt("Do they read the same input?", "these modules are all given the same tensor")
_FUSE = "Or fuse the projections into one."

_MODULE = pl.col("module").cast(pl.String)
_PARENT = _MODULE.str.replace(r"\.?[^.]*$", "")
_REDUCES = is_op("all_reduce", "reduce_scatter")


def find(trace: RankTrace) -> Iterator[Finding]:
    is_own = IS_MODELS_OWN & (_MODULE != "")
    in_backward = pl.col("phase").eq_missing("backward") & ~IN_GRADIENT_HOOK
    calls = trace.calls.filter(is_own, in_backward, _REDUCES, pl.col("kind").ne_missing("implicit"))
    if calls.is_empty():
        return
    forward = trace.calls.filter(IS_MODELS_OWN, pl.col("phase") == "forward")
    # Weights have their gradients reduced too. A norm's is a vector, and a matrix needs no forward reduction.
    dimensions = pl.col("shape").list.len()
    is_activation = (dimensions > 2) | (dimensions.ne_missing(1) & among(forward.filter(_REDUCES), "group"))
    # Backward reaches siblings one after another, and any of them again only in the next microbatch.
    calls = (
        calls.filter(is_activation)
        .with_columns(parent=_PARENT)
        .with_columns(turn=pl.int_range(pl.len()).over("step", "module", "op", "group", "bytes"))
        .with_columns(family=pl.struct("step", "turn", "parent", "op", "group", "bytes").rank("dense"))
        .filter(pl.len().over("family") > 1)
    )
    if calls.is_empty():
        return
    kinds = calls.unique(["parent", "op", "group"]).select("parent", "op", "group")
    inputs = [_count_inputs(forward, calls, *kind) for kind in kinds.iter_rows()]
    calls = (
        calls.join(kinds.with_columns(inputs=pl.Series(inputs)), on=kinds.columns, maintain_order="left")
        .with_columns(is_extra=pl.int_range(pl.len()).over("family") >= pl.col("inputs"))
        .filter(pl.col("is_extra").any().over("family"), IS_FREE)
        .with_columns(layer=pl.col("parent").str.replace_all(r"\b\d+\b", "*"))
    )
    for alike in split(calls, "layer", "op"):
        if alike["is_extra"].any() and not is_mispaired(trace, alike):
            yield _finding(trace, alike)


def _count_inputs(forward: pl.DataFrame, calls: pl.DataFrame, parent: str, op: str, group: str) -> int:
    """How many different tensors the parent's projections must read, going by its forward pass."""
    children = calls.filter(parent=parent, op=op, group=group)
    is_inside = (_MODULE + ".").str.starts_with(f"{parent}." if parent else "")
    forward = forward.filter(pl.col("step").eq_missing(children["step"][0]), is_inside, group=group)
    # In sequence parallelism, a projection gathers its input. Any other call ends a parallel region.
    is_input = is_op("all_gather") & among(children, "module") & (op == "reduce_scatter")
    regions = forward.filter(~is_input).select("module", "stack").n_unique()
    gathered = forward.filter(is_input).unique("module", keep="first")["input_id"].drop_nulls().n_unique()
    return max(regions, gathered, 1)


def _finding(trace: RankTrace, calls: pl.DataFrame) -> Finding:
    family = calls.filter(pl.col("family") == pl.first("family")).reverse()
    call = family.row(0, named=True)
    names = some_of([name.rpartition(".")[2] for name in family["module"]])
    alike = calls["parent"].n_unique() - 1
    where = f"module {call['parent']}" if call["parent"] else "the root module"
    where += f" (+{alike:,} alike)" if alike else ""
    needed = f"{call['inputs']} {call['op']} calls" if call["inputs"] > 1 else f"one {call['op']}"
    message = f"In {where}, {names} each reduce the gradient of their input, where {needed} would do."
    fix = f"{_fix(family)} {_FUSE}"
    variant = call["layer"], call["op"]
    return trace.finding(
        "sibling_reductions",
        calls,
        message,
        fix,
        doubt=_DOUBT,
        removed=pl.col("is_extra"),
        at=call,
        variant=variant,
    )


def _fix(family: pl.DataFrame) -> str:
    call = family.row(0, named=True)
    if family.select(
        (pl.col("cause").eq_missing("megatron") | has_text("autograd_node", "^LinearWithGrad")).any()
    ).item():
        if call["op"] == "reduce_scatter":
            mapping = "gather_from_sequence_parallel_region"
        else:
            mapping = "copy_to_tensor_model_parallel_region"
        return (
            f"Call `{mapping}` on the input once, and build each `ColumnParallelLinear` with "
            "`disable_grad_reduce=True` and without `sequence_parallel`."
        )
    if family.select(has_text("autograd_node", "FromTorchTensor|^Redistribute").all()).item():
        return (
            "Make the input a replicated DTensor once, before the projections, with `PrepareModuleInput` on "
            "their parent or `DTensor.from_local` in its forward. Their gradients then add up before one "
            "reduction."
        )
    return (
        "Apply the function whose backward reduces the gradient once, before the projections, and give them "
        "all its result."
    )
