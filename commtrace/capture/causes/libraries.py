"""The parts of torch that a file's name is enough to recognise, and direct calls."""

from commtrace.capture.causes.verdict import Refinements, Stack, Verdict, is_users_call

_C10D = "distributed/distributed_c10d.py"
_CHECKPOINT = "distributed/checkpoint/"
_ZERO = "distributed/optim/zero_redundancy_optimizer.py"

# Path, functions, cause and detail. The first that matches wins.
_WORK = (
    (_C10D, ("init_process_group", "_new_group_with_tag", "split_group"), "setup", "process group"),
    ("distributed/device_mesh.py", (), "setup", "device mesh"),
    ("utils/data/dataloader.py", ("_share_dist_seed",), "setup", "data loader seed"),
    ("_dynamo/convert_frame.py", (), "setup", "compiler"),
    ("_inductor/compile_fx.py", ("_compile_fx_inner",), "setup", "compiler"),
    (_CHECKPOINT + "state_dict_saver.py", (), "checkpoint", "save"),
    (_CHECKPOINT + "state_dict_loader.py", (), "checkpoint", "load"),
    (_CHECKPOINT + "state_dict.py", (), "checkpoint", "state dict"),
    (_CHECKPOINT, (), "checkpoint", None),
    (_ZERO, ("consolidate_state_dict",), "zero", "state dict"),
    (_ZERO, ("_broadcast_params_from_rank",), "zero", "parameters"),
    (_ZERO, (), "zero", None),
    ("distributed/algorithms/ddp_comm_hooks/ddp_zero_hook.py", ("_broadcast_bucket",), "zero", "parameters"),
    ("nn/modules/_functions.py", ("forward",), "sync_batch_norm", "statistics"),
    ("nn/modules/_functions.py", ("backward",), "sync_batch_norm", "gradients"),
)
# FSDP1 calls these too, and says more.
_LAST_RESORTS = (
    ("distributed/_state_dict_utils.py", "checkpoint", "state dict"),
    ("distributed/_shard/", "distribute", "sharded tensor"),
)


def judge_library(stack: Stack, refinements: Refinements) -> Verdict | None:
    for path, functions, cause, detail in _WORK:
        if stack.in_library.find(path, *functions):
            return Verdict(cause, detail)
    return None


def judge_the_rest(stack: Stack) -> Verdict:
    frames = stack.in_library
    for path, cause, detail in _LAST_RESORTS:
        if frames.find(path):
            return Verdict(cause, detail)
    # One call of all_gather_object and its like is several collectives of bytes.
    names = [frame.code.co_name for frame in frames.under(_C10D)]
    if names and "object" in names[-1]:
        return Verdict("user", names[-1])
    # Otherwise C++ made the call, and these frames, if any, only watch it.
    return Verdict("user" if names or any(map(is_users_call, stack.all)) else None)
