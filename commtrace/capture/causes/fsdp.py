"""FSDP2, its hybrid and replicated forms, and FSDP1."""

from typing import Any

from commtrace.capture.causes.verdict import Refinements, Stack, Verdict
from commtrace.capture.compat.manifest import Fsdp1, Fsdp2, Modules
from commtrace.capture.context.modules import join_path

# FSDP1's other reasons to communicate. The first that matches wins.
_OTHER_WORK = {
    Fsdp1.state_dict: "state dict",
    Fsdp1.optimizer_state: "optimizer state dict",
    Fsdp1.summon: "summon full parameters",
    Fsdp1.order_check: "execution order check",
    Fsdp1.start_up: "start-up",
    Fsdp1.scaler: "gradient scaler",
    Fsdp1.clipping: "gradient clipping",
}


def judge_fsdp2(stack: Stack, refinements: Refinements) -> Verdict | None:
    # Past the user's frames too: a custom all-gather or an all-reduce hook does FSDP's work.
    frames = stack.in_module
    frame = frames.find(Fsdp2.unshard, Fsdp2.reduce)
    if frame is None:
        return None
    if frame.runs(Fsdp2.reduce):
        detail = "gradient reduction"
    else:
        detail = "prefetch" if frames.find(Fsdp2.prefetch) else "unshard"

    def refine(group: Any) -> Any:
        # Several modules can share one group. The first stands for them.
        module = next(iter(getattr(group, Fsdp2.modules.name, ())), None)
        # A pipeline unshards a module before calling it, so the tracer may not have met it yet.
        path = getattr(group, Fsdp2.path.name, None) if Modules.is_on else None
        return refinements.get(
            module=module,
            path=path and join_path(path),
            mesh=getattr(getattr(group, Fsdp2.mesh.name, None), "mesh", None),
        )

    return Verdict("fsdp", detail, refine, [frame.slot_of("self")], is_constant=True)


def judge_fsdp1(stack: Stack, refinements: Refinements) -> Verdict | None:
    frames = stack.in_module
    frame = frames.find(Fsdp1.unshard, Fsdp1.reduce, Fsdp1.reduce_unsharded)
    if frame is None and stack.in_library.find(Fsdp1.package) is None:
        return None
    detail = frames.look_up(_OTHER_WORK)
    if frame is None:
        return Verdict("fsdp", detail)
    if not frame.runs(Fsdp1.unshard):
        detail = "gradient reduction"
    elif detail is None:
        detail = "prefetch" if frames.find(Fsdp1.prefetch) else "unshard"

    def refine(state: Any, handle: Any) -> Any:
        return refinements.get(
            module=getattr(handle, Fsdp1.module.name, None), mesh=getattr(state, Fsdp1.mesh.name, None)
        )

    return Verdict("fsdp", detail, refine, [frame.slot_of("state"), frame.slot_of("handle")])
