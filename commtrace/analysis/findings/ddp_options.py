"""What DDP sends in every step besides gradients, which an option turns off."""

from collections.abc import Iterator
from typing import NamedTuple

from commtrace.analysis.findings.frameworks import driver_of
from commtrace.analysis.findings.rank_trace import IS_FREE, Doubt, Finding, RankTrace, is_work_of


class _Option(NamedTuple):
    name: str
    detail: str  # of its calls
    kind: str
    message: str
    doubt: Doubt


_OPTIONS = (
    _Option(
        "find_unused_parameters",
        "unused parameters",
        "unused_parameter_search",
        "DDP searches for unused parameters in every step, which walks the autograd graph and adds an "
        "all_reduce.",
        Doubt(
            "Does every parameter get a gradient in every step?",
            "no branch or expert is ever skipped on any rank, as DDP would then raise an error",
        ),
    ),
    _Option(
        "broadcast_buffers",
        "buffers",
        "buffer_broadcast",
        "DDP broadcasts the model's buffers from rank 0 in every step.",
        Doubt(
            "Can each rank keep its own?",
            "the buffers are constant and alike on all ranks, as masks and rotary frequencies are, or may "
            "drift apart, as BatchNorm's running statistics would",
        ),
    ),
)
_FIXES = {
    None: "Pass `{}=False` to `DistributedDataParallel`.",
    "transformers": "Pass `ddp_{}=False` to `TrainingArguments`.",
    "lightning": "Pass `strategy=DDPStrategy({}=False)` to `Trainer`.",
    "fabric": "Pass `strategy=DDPStrategy({}=False)` to `Fabric`.",
    "accelerate": "Pass `kwargs_handlers=[DistributedDataParallelKwargs({}=False)]` to `Accelerator`.",
}


def find(trace: RankTrace) -> Iterator[Finding]:
    for option in _OPTIONS:
        calls = trace.calls.filter(is_work_of("ddp", option.detail))
        if not calls["is_free"].any() or not calls.select(trace.in_most_steps()).item():
            continue
        driver = driver_of(trace)
        fix = _FIXES[driver].format(option.name)
        if option.name == "broadcast_buffers" and driver is None:
            fix += (
                " From torch 2.13, `forward_sync_buffers=False` does that, and still syncs them at the start."
            )
        # The option is given where the model is wrapped.
        wrapping = trace.calls.filter(is_work_of("ddp", "start-up"))
        yield trace.finding(
            option.kind,
            calls.filter(IS_FREE),
            option.message,
            fix,
            doubt=option.doubt,
            removed=True,
            at=wrapping.row(0, named=True) if wrapping["source"].n_unique() == 1 else None,
        )
