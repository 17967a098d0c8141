"""The parts of torch that a file's name is enough to recognise, and direct calls."""

from commtrace.capture.causes import frameworks
from commtrace.capture.causes.verdict import Refinements, Stack, Verdict, is_users_call
from commtrace.capture.compat.manifest import (
    Cause,
    Checkpoints,
    DirectCalls,
    Distribution,
    SetUp,
    SyncBatchNorm,
    Zero,
)
from commtrace.capture.compat.pieces import Code, Feature
from commtrace.capture.context.frames import Frames
from commtrace.capture.context.meshes import MeshNames

# The first that matches wins.
_VERDICTS = {
    SetUp.default_group: Verdict("setup", "process group"),
    SetUp.new_group: Verdict("setup", "process group"),
    SetUp.split_group: Verdict("setup", "process group"),
    SetUp.mesh: Verdict("setup", "device mesh"),
    SetUp.seed: Verdict("setup", "data loader seed"),
    SetUp.dynamo: Verdict("setup", "compiler"),
    SetUp.inductor: Verdict("setup", "compiler"),
    Checkpoints.save: Verdict("checkpoint", "save"),
    Checkpoints.load: Verdict("checkpoint", "load"),
    Checkpoints.state_dict: Verdict("checkpoint", "state dict"),
    Checkpoints.package: Verdict("checkpoint"),
    Zero.state_dict: Verdict("zero", "state dict"),
    Zero.parameters: Verdict("zero", "parameters"),
    Zero.module: Verdict("zero"),
    Zero.overlapped: Verdict("zero", "parameters"),
    SyncBatchNorm.forward: Verdict("sync_batch_norm", "statistics"),
    SyncBatchNorm.backward: Verdict("sync_batch_norm", "gradients"),
}
# FSDP1 calls these too, and says more.
_LAST_RESORTS = {
    Checkpoints.gathering: Verdict("checkpoint", "state dict"),
    Distribution.sharded_tensor: Verdict("distribute", "sharded tensor"),
}


def judge_library(stack: Stack, refinements: Refinements) -> Verdict | None:
    return stack.in_library.look_up(_VERDICTS)


def judge_the_rest(stack: Stack, refinements: Refinements, meshes: MeshNames) -> Verdict:
    frames = stack.in_library
    if verdict := frames.look_up(_LAST_RESORTS):
        return verdict
    if _may_have_a_lost_cause(frames):
        return Verdict("unknown")
    cause, detail, dimension = frameworks.explain(stack.in_frameworks)
    names = [frame.code.co_name for frame in frames.running(DirectCalls.c10d, DirectCalls.functional)]
    # One call of all_gather_object and its like is several collectives of bytes.
    if names and "object" in names[-1]:
        detail = names[-1]
    # Without either, C++ made the call, and these frames, if any, only watch it.
    if cause is None and (names or any(map(is_users_call, stack.all))):
        cause = "user"
    if dimension is not None:
        return Verdict(cause, detail, refinements.on_dimensions({None: dimension}))
    if any("all_to_all" in name for name in names) and (by_group := meshes.names_for_all_to_all()):
        return Verdict(cause, detail, refinements.on_dimensions(by_group))
    return Verdict(cause, detail)


def _may_have_a_lost_cause(frames: Frames) -> bool:
    """A piece that is missing may be anywhere, so only a call straight into c10d is surely the user's."""
    lost = [piece for cause in Cause.__subclasses__() if not cause.is_on for piece in _code_of(cause)]
    known = [frame for frame in frames if frame.module]
    if not lost or not known:
        return False
    return not known[-1].runs(*_code_of(DirectCalls)) or any(frame.runs(*lost) for frame in known)


def _code_of(feature: type[Feature]) -> list[Code]:
    return [piece for piece in feature.pieces() if isinstance(piece, Code)]
