"""Which framework drives the training loop, so that a fix can be given in its words."""

import polars as pl

from commtrace.analysis.findings.rank_trace import RankTrace, has_text, is_work_of

# For each: the cause of its calls, its files, and the user's line that has it wrap the model. One that is
# built on another comes first. A model from transformers says nothing about who trains it.
_SIGNS = {
    "transformers": (None, r"/transformers/trainer\w*\.py:", r"(?i)trainer.*\.train\(|^\)\.train\("),
    "fabric": (None, r"/(lightning/|lightning_)fabric/fabric\.py:", r"(?i)fabric\.setup"),
    "lightning": ("lightning", r"/(lightning/pytorch|pytorch_lightning)/", r"\.fit\("),
    "accelerate": ("accelerate", r"/accelerate/accelerator\.py:", r"(?i)accelerator\.prepare"),
}


def driver_of(trace: RankTrace) -> str | None:
    """A key of `_SIGNS`, or None for a loop of the user's own."""
    calls = trace.calls.select("cause", "cause_detail", "phase", "stack", "_code").unique()
    # Outside the model, only its Trainer communicates, directly or through accelerate.
    is_trainer = pl.col("cause").eq_missing("transformers") & pl.col("phase").eq_missing("other")
    is_trainer |= is_work_of("accelerate", "token count", "evaluation", "logging")
    if calls.select(is_trainer.any()).item():
        return "transformers"
    wraps_model = pl.col("cause_detail").eq_missing("start-up")
    for name, (cause, files, code) in _SIGNS.items():
        is_sign = has_text("stack", files) | (wraps_model & has_text("_code", code))
        if cause in calls["cause"].drop_nulls().to_list() or calls.select(is_sign.any()).item():
            return name
    return None
