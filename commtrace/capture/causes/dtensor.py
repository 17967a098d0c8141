"""Redistributions, and what DTensor communicates outside them."""

from typing import Any

from commtrace.capture.causes.fsdp import FSDP, STATE_DICT_FILES
from commtrace.capture.causes.verdict import Refinements, Stack, Verdict, on_own_mesh
from commtrace.capture.compat.patches import Patches
from commtrace.capture.compat.torch_internals import (
    DTENSOR_MODULE,
    REDISTRIBUTE_FUNCTION,
    REDISTRIBUTE_MODULE,
    require,
)
from commtrace.capture.native import extension

_TENSOR = "distributed/tensor/"
_CONTEXT_PARALLEL = _TENSOR + "experimental/_context_parallel/"
_LOSS = _TENSOR + "parallel/loss.py"

# Who wanted a redistribution. The first that matches wins.
_REQUESTERS = (
    (("nn/utils/clip_grad.py",), "gradient clipping"),
    (STATE_DICT_FILES, "fsdp state dict"),
    (("distributed/checkpoint/", "distributed/_state_dict_utils.py"), "checkpoint"),
    ((_CONTEXT_PARALLEL,), "context parallel"),
    ((_LOSS,), "loss_parallel"),
    (("amp/grad_scaler.py",), "gradient scaler"),
)

# Path, functions, cause and detail. The first that matches wins.
_WORK = (
    (_LOSS, ("_log_softmax",), "loss_parallel", "log_softmax"),
    (_LOSS, ("_nll_loss_forward",), "loss_parallel", "nll_loss"),
    (_LOSS, (), "loss_parallel", None),
    (_CONTEXT_PARALLEL, ("_templated_ring_attention",), "context_parallel", "ring attention"),
    (_CONTEXT_PARALLEL, ("_templated_ring_attention_backward",), "context_parallel", "ring attention"),
    (_CONTEXT_PARALLEL, ("context_parallel_unshard",), "context_parallel", "unshard"),
    (_CONTEXT_PARALLEL + "_cp_custom_ops.py", (), "context_parallel", "flex attention"),
    (_CONTEXT_PARALLEL, (), "context_parallel", None),
    (_TENSOR + "_random.py", (), "dtensor", "random state"),
    (_TENSOR + "parallel/api.py", ("parallelize_module",), "distribute", "parallelize_module"),
    (_TENSOR + "_api.py", ("distribute_module",), "distribute", "distribute_module"),
    (_TENSOR + "_api.py", ("distribute_tensor",), "distribute", "distribute_tensor"),
    (_TENSOR + "_api.py", ("from_local",), "distribute", "from_local"),
    (_TENSOR + "_utils.py", ("compute_global_tensor_shape",), "dtensor", "global shape"),
)


def follow_dtensor(patches: Patches) -> None:
    node_forward = extension.Hook.NODE_FORWARD

    def follow_redistributions(module: Any) -> None:
        original = require(module, REDISTRIBUTE_FUNCTION)
        patches.rebind(REDISTRIBUTE_FUNCTION, original, extension.wrap_redistribute(original))
        # It makes the backward differentiable, and torch 2.11 lacks it.
        if hasattr(module, "NestedRedistribute"):
            patches.hook(module.NestedRedistribute.forward, node_forward)

    patches.when_imported(REDISTRIBUTE_MODULE, follow_redistributions)
    patches.hook_when_imported(REDISTRIBUTE_MODULE, "Redistribute.forward", node_forward)
    patches.hook_when_imported(DTENSOR_MODULE, "_FromTorchTensor.forward", node_forward)


def judge_redistribution(stack: Stack, refinements: Refinements) -> Verdict | None:
    """The stack is either that of a redistribution's own row, or that of a collective inside one."""
    frames = stack.in_module
    begins_one = bool(frames) and REDISTRIBUTE_FUNCTION in frames[0].code.co_names
    if not begins_one and frames.find(_TENSOR + "_redistribute.py", REDISTRIBUTE_FUNCTION) is None:
        return None
    if frame := frames.find(FSDP + "_fully_shard/_fsdp_param.py", "_get_grad_inner_tensor"):

        def refine(parameter: Any) -> Any:
            return refinements.get(module=getattr(getattr(parameter, "_module_info", None), "module", None))

        return Verdict("redistribution", "fsdp gradient reduction", refine, [frame.probe("self")])
    return Verdict(
        "redistribution", next((who for paths, who in _REQUESTERS if any(frames.under(*paths))), None)
    )


def judge_dtensor(stack: Stack, refinements: Refinements) -> Verdict | None:
    frames = stack.in_library
    # Only the origin of from_local's node is wanted here, at every call, so it must not cost a refiner.
    # From torch 2.14 on, Function.apply has no frame.
    if any(
        f.runs("autograd/function.py", "apply") or f.runs(_TENSOR + "_api.py", "from_local")
        for f in frames[:1]
    ):
        return None
    for path, functions, cause, detail in _WORK:
        if frames.find(path, *functions):
            return on_own_mesh(cause, detail, frames, refinements)
    # Operators such as argmax, equal and convolution, whose handlers communicate by themselves.
    handlers = frames.under(
        _TENSOR + "_nonlinear_redux.py", _TENSOR + "_tp_conv.py", _TENSOR + "_dispatch.py"
    )
    frame = next((frame for frame in handlers if frame.has("op_call") and frame.has("args")), None)
    if frame is None or frame.code.co_name == "_dispatch_get_local_results_slow_path":
        return None

    def refine(operator: Any, arguments: Any) -> Any:
        mesh = getattr(arguments[0], "device_mesh", None) if arguments else None
        return refinements.get(detail=None if operator is None else str(operator), mesh=mesh)

    return Verdict("dtensor", None, refine, [frame.probe("op_call"), frame.probe("args")])
