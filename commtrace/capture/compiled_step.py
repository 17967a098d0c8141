"""`commtrace.step()` as an operator, so that a compiled function can call it without a graph break.

The graph is the same whether or not a trace is open, so starting or stopping one recompiles nothing.
"""

import sys

import torch
import torch._library.effects

from commtrace.capture.compat.manifest import Required


@torch.library.custom_op("commtrace::step", mutates_args=())
def step() -> None:
    recording = sys.modules.get("commtrace.capture.recording")
    if recording is not None:
        recording.step()


step.register_fake(lambda: None)
# Otherwise the compiler drops an operator that returns nothing.
step.register_effect(Required.ordered_effect.get())
