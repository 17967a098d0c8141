"""Reads a call's cause from the names of the spans around it."""

import re
from collections.abc import Sequence
from typing import Any

STEP = re.compile(r"ProfilerStep#(\d{1,9})")
REDISTRIBUTION = re.compile(r"redistribute (\[.*\]) -> (\[.*\])")
AUTOGRAD = "autograd::engine::evaluate_function: "
# DDP opens no span around a bucket's all-reduce, but fills the bucket just before it, in the same node.
REDUCER = ("torch::distributed::reducer::", "torch.distributed.ddp.reducer::")

_FSDP = re.compile(r"(?:FSDP::|FullyShardedDataParallel\.)(\w+)(?: \((.*)\))?(?: for .*)?")
_FSDP_WRAPPER = "FullyShardedDataParallel.forward"  # holds the user's own forward too
_COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph")
_PHASES = {
    "Optimizer.step#": "optimizer",
    AUTOGRAD: "backward",
    "FSDP::pre_backward": "backward",
    "FSDP::post_backward": "backward",
    "FSDP::root_post_backward": "backward",
}
_FORWARD = ("DistributedDataParallel.forward", _FSDP_WRAPPER, "FSDP::pre_forward", "FSDP::root_pre_forward")
_DTENSOR = ("Redistribute", "RedistributeBackward")


def is_scope(name: str) -> bool:
    return (
        name.startswith((*_PHASES, *_FORWARD, *_COMPILED, *REDUCER))
        or name in _DTENSOR
        or bool(REDISTRIBUTION.fullmatch(name) or _FSDP.fullmatch(name))
    )


def explain(names: Sequence[str]) -> dict[str, Any]:
    """The cause columns of a call inside the scopes `names`, outermost first."""
    found: dict[str, Any] = {"cause": "unknown"}
    for name in names:
        if name.startswith(AUTOGRAD):
            found["autograd_node"] = name.removeprefix(AUTOGRAD)
        if phase := next((phase for prefix, phase in _PHASES.items() if name.startswith(prefix)), None):
            found["phase"] = phase
        elif name.startswith(_FORWARD):
            found["phase"] = "recompute" if found.get("phase") in ("backward", "recompute") else "forward"

        if name in _DTENSOR or REDISTRIBUTION.fullmatch(name):
            found.update(cause="redistribution", cause_detail=None)
        elif name.startswith(_COMPILED):
            found.update(cause="compiled", cause_detail=None)
        elif name != _FSDP_WRAPPER and (fsdp := _FSDP.fullmatch(name)):
            detail = _fsdp_detail(fsdp[1], found.get("cause_detail"))
            root = "" if name.startswith("FSDP::") else None  # FSDP2 names every module but the root
            found.update(cause="fsdp", cause_detail=detail, module=fsdp[2] or root)
    return found


def _fsdp_detail(stage: str, outer: str | None) -> str | None:
    """In the words that a journal uses."""
    if "prefetch" in stage or outer == "prefetch":
        return "prefetch"
    if "post_backward" in stage:
        return "gradient reduction"
    return "unshard" if "all_gather" in stage or "pre_" in stage else outer
