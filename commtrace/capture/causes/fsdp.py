"""FSDP2, its hybrid and replicated forms, and FSDP1."""

from typing import Any

from commtrace.capture.causes.verdict import Refinements, Stack, Verdict

FSDP = "distributed/fsdp/"
STATE_DICT_FILES = (FSDP + "_state_dict_utils.py", FSDP + "_optim_utils.py")
_PARAM_GROUP = FSDP + "_fully_shard/_fsdp_param_group.py"
_RUNTIME = FSDP + "_runtime_utils.py"

# FSDP1's other reasons to communicate. The first that matches wins.
_OTHER_WORK = (
    (STATE_DICT_FILES[0], (), "state dict"),
    (STATE_DICT_FILES[1], (), "optimizer state dict"),
    (FSDP + "_unshard_param_utils.py", (), "summon full parameters"),
    (FSDP + "_exec_order_utils.py", (), "execution order check"),
    (FSDP + "_init_utils.py", (), "start-up"),
    (FSDP + "sharded_grad_scaler.py", (), "gradient scaler"),
    (FSDP, ("clip_grad_norm_",), "gradient clipping"),
)


def judge_fsdp2(stack: Stack, refinements: Refinements) -> Verdict | None:
    # Past the user's frames too: a custom all-gather or an all-reduce hook does FSDP's work.
    frames = stack.in_module
    frame = frames.find(_PARAM_GROUP, "unshard", "post_backward")
    if frame is None:
        return None
    if frame.code.co_name == "post_backward":
        detail = "gradient reduction"
    else:
        detail = "prefetch" if frames.find(_PARAM_GROUP, "_prefetch_unshard") else "unshard"

    def refine(group: Any) -> Any:
        # Several modules can share one group. The first stands for them.
        module = next(iter(getattr(group, "modules", ())), None)
        # A pipeline unshards a module before calling it, so the tracer may not have met it yet.
        met = refinements.modules.path_of(module) is not None
        return refinements.get(
            module=module,
            path=None if met else getattr(group, "_module_fqn", None),
            mesh=getattr(getattr(group, "mesh_info", None), "mesh", None),
        )

    return Verdict("fsdp", detail, refine, [frame.probe("self")])


def judge_fsdp1(stack: Stack, refinements: Refinements) -> Verdict | None:
    frames = stack.in_module
    frame = frames.find(_RUNTIME, "_unshard", "_reduce_grad", "_reduce_grad_no_shard")
    if frame is None and stack.in_library.find(FSDP) is None:
        return None
    detail = next((detail for path, names, detail in _OTHER_WORK if frames.find(path, *names)), None)
    if frame is None:
        return Verdict("fsdp", detail)
    if frame.code.co_name != "_unshard":
        detail = "gradient reduction"
    elif detail is None:
        detail = "prefetch" if frames.find(_RUNTIME, "_prefetch_handle") else "unshard"

    def refine(state: Any, handle: Any) -> Any:
        return refinements.get(
            module=getattr(handle, "_fully_sharded_module", None), mesh=getattr(state, "_device_mesh", None)
        )

    return Verdict("fsdp", detail, refine, [frame.probe("state"), frame.probe("handle")])
