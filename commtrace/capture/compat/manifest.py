"""Every name inside torch or a framework that tracing relies on, by the feature that needs it.

Each piece is checked when the job imports its module. One that is missing turns off its feature, and the
trace gets a note that begins with the feature's `loss`. Pieces that no Python refers to are read by `csrc`.
"""

from commtrace.capture.compat.pieces import Attribute, Code, Feature, Field

_C10D = "torch.distributed.distributed_c10d"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_MESH = "torch.distributed.device_mesh"
_TENSOR = "torch.distributed.tensor"
_FSDP = "torch.distributed.fsdp"
_AOT = "torch._functorch._aot_autograd"


# What every job uses


class Questions(Feature):
    loss = "Calls have no cause, line or module, groups have no members, and redistributions are missing"
    # The native tracer can ask Python nothing unless it can hide that from Dynamo.
    set_eval_frame = Attribute("torch._C", "_dynamo.eval_frame.set_eval_frame")


class Stacks(Feature):
    loss = "Calls have no cause or line"
    backward_pass = Code("torch.autograd.graph", "_engine_run_backward")


class Modules(Feature):
    loss = "Calls have no module, and some have no phase"
    _MODULE = "torch.nn.modules.module"
    call = Attribute(_MODULE, "Module._call_impl")
    calling = Code(_MODULE, "_call_impl")
    about_to_call = Code(_MODULE, "_wrapped_call_impl")
    parameters = Field(_MODULE, "_parameters")


class Steps(Feature):
    loss = "Only commtrace.step() counts steps, and some calls have no phase"
    _OPTIMIZER = "torch.optim.optimizer"
    wrap_step = Attribute(_OPTIMIZER, "Optimizer.profile_hook_step")
    stepping = Code(_OPTIMIZER, "wrapper", "post_hook", "out")
    is_wrapped = Field(_OPTIMIZER, "hooked")


class SkippedSteps(Feature):
    loss = "A step that GradScaler skips is merged with the next"
    step = Attribute("torch.amp.grad_scaler", "GradScaler.step")


class PrimingSteps(Feature):
    loss = "Taking or loading a new optimizer's state counts as a step"
    prime = Attribute("torch.distributed.checkpoint.state_dict", "_init_optim_state")


class Recomputation(Feature):
    loss = "Some recomputed calls count as backward"
    _CHECKPOINT = "torch.utils.checkpoint"
    reentrant = Attribute(_CHECKPOINT, "CheckpointFunction.backward")
    first_run = Code(_CHECKPOINT, "checkpoint")
    deferred_first_run = Code(_CHECKPOINT, "_checkpoint_impl", since="2.14")
    second_run = Code(_CHECKPOINT, "recompute_fn")


class Groups(Feature):
    loss = "Groups have no members, so calls are not matched across ranks"
    address = Attribute(_C10D, "ProcessGroup._id")
    ranks = Attribute(_C10D, "_world.pg_group_ranks")


class Meshes(Feature):
    loss = "Calls have no mesh dimension"
    address = Attribute(_C10D, "ProcessGroup._id")
    group_names = Attribute(_C10D, "_world.pg_names")
    make = Attribute(_MESH, "DeviceMesh.__init__")
    names = Field(_MESH, "_mesh_dim_names")
    names_of_groups = Field(_MESH, "_dim_group_names")
    groups = Field(_MESH, "_pg_registry")
    flattened = Field(_MESH, "_flatten_mapping")
    root = Field(_MESH, "_root_mesh")


class Batches(Feature):
    loss = "The times of calls that NCCL launches as one batch are bounds at best"
    start = Attribute(_C10D, "ProcessGroup._start_coalescing")
    end = Attribute(_C10D, "ProcessGroup._end_coalescing")


class BlockingSends(Feature):
    loss = "Blocking sends and receives count as asynchronous"
    send = Code(_C10D, "send")
    recv = Code(_C10D, "recv")


class BackwardLines(Feature):
    loss = "Some calls in backward have their module's line instead of their own"
    redistribute = Attribute(_TENSOR + "._redistribute", "Redistribute.forward")
    nested = Attribute(_TENSOR + "._redistribute", "NestedRedistribute.forward", since="2.12")
    from_local = Attribute(_TENSOR + "._api", "_FromTorchTensor.forward")
    custom_operator = Code("torch._library.autograd", "forward")
    functional = Code(_FUNCTIONAL)
    differentiable = Code("torch.distributed.nn.functional")


class SymmetricMemory(Feature):
    loss = "Calls on symmetric memory may be missing"
    operators = Code("torch.distributed._symmetric_memory")
    handle = Attribute("torch._C", "_distributed_c10d._SymmetricMemory")


class BackwardSpans(Feature):
    loss = "Backward passes are not timed, and neither are some of DDP's waits"
    run = Attribute("torch._C", "_ImperativeEngine.run_backward")


class DataSpans(Feature):
    loss = "Time spent fetching from a DataLoader is unknown"
    loader = Attribute("torch.utils.data.dataloader", "DataLoader")
    iterator = Attribute("torch.utils.data.dataloader", "_BaseDataLoaderIter")


class FutureWaits(Feature):
    loss = "Waits on a call's future are not timed"
    of_work = Attribute("torch._C", "_distributed_c10d.Work.get_future")
    of_all = Attribute("torch._C", "_collect_all")
    then = Attribute("torch._C", "Future.then")
    wait = Attribute("torch._C", "Future.wait")


class GroupCreations(Feature):
    loss = "The calls that make process groups are missing"
    default = Attribute(_C10D, "init_process_group")
    new = Attribute(_C10D, "new_group")
    split = Attribute(_C10D, "split_group")


class Cause(Feature):
    """A source of calls. While any is off, no call that torch made for the user has the cause `user`."""


class DirectCalls(Feature):
    loss = "Object collectives have no detail"
    c10d = Code(_C10D)
    logged = Code("torch.distributed.c10d_logger")
    functional = Code(_FUNCTIONAL)
    differentiable = Code("torch.distributed.nn")
    operator = Code("torch._ops")


# DTensor


class Redistributions(Cause):
    loss = "DTensor's redistributions are missing, and their calls have no cause"
    _REDISTRIBUTE = _TENSOR + "._redistribute"
    function = Attribute(_REDISTRIBUTE, "redistribute_local_tensor")
    running = Code(_REDISTRIBUTE, "redistribute_local_tensor", "local_tensor", "current_spec", "target_spec")
    forward = Code(_REDISTRIBUTE, "forward", "input")
    backward = Code(_REDISTRIBUTE, "backward", "grad_output")
    package = Code(_TENSOR)
    local_tensor = Field(_TENSOR + "._api", "_local_tensor")
    placements = Field(_TENSOR + "._dtensor_spec", "placements")
    mesh = Field(_TENSOR + "._dtensor_spec", "mesh")
    shape = Field(_TENSOR + "._dtensor_spec", "tensor_meta")
    awaited_tensor = Field(_FUNCTIONAL, "elem")


class ImplicitRedistributions(Feature):
    loss = "Redistributions have no kind, operator or argument"
    _DISPATCH = _TENSOR + "._dispatch"
    argument = Code(_DISPATCH, "redistribute_local_args", "i", "suggested_input_schema")
    operator = Code(_DISPATCH, "_dispatch_get_local_results_slow_path", "args")
    schema_operator = Field(_TENSOR + "._op_schema", "op")


class GradientTools(Feature):
    loss = "Redistributions for clipping or scaling gradients have no detail"
    clipping = Code("torch.nn.utils.clip_grad")
    scaler = Code("torch.amp.grad_scaler")


class LossParallel(Cause):
    loss = "The calls of loss_parallel have no cause"
    _LOSS = _TENSOR + ".parallel.loss"
    log_softmax = Code(_LOSS, "_log_softmax", "mesh")
    nll_loss = Code(_LOSS, "_nll_loss_forward", "mesh")
    module = Code(_LOSS)


class ContextParallel(Cause):
    loss = "The calls of context-parallel attention have no cause"
    _PACKAGE = _TENSOR + ".experimental._context_parallel"
    ring = Code(_PACKAGE + "._attention", "_templated_ring_attention")
    ring_backward = Code(_PACKAGE + "._attention", "_templated_ring_attention_backward")
    unshard = Code(_PACKAGE + "._attention", "context_parallel_unshard", "mesh")
    flex = Code(_PACKAGE + "._cp_custom_ops")
    package = Code(_PACKAGE)


class Distribution(Cause):
    loss = "Calls that make distributed tensors have no cause"
    parallelize_module = Code(_TENSOR + ".parallel.api", "parallelize_module", "device_mesh")
    distribute_module = Code(_TENSOR + "._api", "distribute_module", "device_mesh")
    distribute_tensor = Code(_TENSOR + "._api", "distribute_tensor", "device_mesh")
    from_local = Code(_TENSOR + "._api", "from_local", "device_mesh")
    function_call = Code("torch.autograd.function", "apply")
    sharded_tensor = Code("torch.distributed._shard")


class DTensorOperators(Cause):
    loss = "DTensor's calls outside a redistribution have no cause"
    random_state = Code(_TENSOR + "._random")
    global_shape = Code(_TENSOR + "._utils", "compute_global_tensor_shape", "mesh")
    reductions = Code(_TENSOR + "._nonlinear_redux")
    convolutions = Code(_TENSOR + "._tp_conv")
    dispatch = Code(_TENSOR + "._dispatch")
    last_step = Code(_TENSOR + "._dispatch", "_dispatch_fast_path_python_tail", "op_call", "args")
    redistributing = Code(_TENSOR + "._dispatch", "_dispatch_get_local_results_slow_path")


# The rest of torch.distributed


class Fsdp2(Cause):
    loss = "FSDP2's calls have no detail, and have the module that is running instead of their unit"
    _GROUP = _FSDP + "._fully_shard._fsdp_param_group"
    _PARAMETER = _FSDP + "._fully_shard._fsdp_param"
    unshard = Code(_GROUP, "unshard", "self")
    reduce = Code(_GROUP, "post_backward", "self")
    prefetch = Code(_GROUP, "_prefetch_unshard")
    local_gradient = Code(_PARAMETER, "_get_grad_inner_tensor", "self")
    modules = Field(_GROUP, "modules")
    path = Field(_GROUP, "_module_fqn")
    mesh = Field(_GROUP, "mesh_info")
    owner = Field(_PARAMETER, "_module_info")


class MissingGradients(Feature):
    loss = "The parameters that FSDP2 finds without a gradient are not named"
    _PACKAGE = _FSDP + "._fully_shard"
    # The decorator calls what it wraps with *args, which a hook needs.
    reduce = Attribute(_PACKAGE + "._fsdp_collectives", "foreach_reduce.__wrapped__")
    caller = Code(_PACKAGE + "._fsdp_param_group", "post_backward", "self")
    parameters = Field(_PACKAGE + "._fsdp_param_group", "fsdp_params")
    name = Field(_PACKAGE + "._fsdp_param", "_param_fqn")
    sharded = Field(_PACKAGE + "._fsdp_param", "sharded_param")


class Fsdp1(Cause):
    loss = "FSDP1's calls have no cause"
    _RUNTIME = _FSDP + "._runtime_utils"
    unshard = Code(_RUNTIME, "_unshard", "state", "handle")
    reduce = Code(_RUNTIME, "_reduce_grad", "state", "handle")
    reduce_unsharded = Code(_RUNTIME, "_reduce_grad_no_shard", "state", "handle")
    prefetch = Code(_RUNTIME, "_prefetch_handle")
    state_dict = Code(_FSDP + "._state_dict_utils")
    optimizer_state = Code(_FSDP + "._optim_utils")
    summon = Code(_FSDP + "._unshard_param_utils")
    order_check = Code(_FSDP + "._exec_order_utils")
    start_up = Code(_FSDP + "._init_utils")
    scaler = Code(_FSDP + ".sharded_grad_scaler")
    clipping = Code(_FSDP + ".fully_sharded_data_parallel", "clip_grad_norm_")
    package = Code(_FSDP)
    module = Field(_FSDP + "._flat_param", "_fully_sharded_module")
    mesh = Field(_FSDP + "._init_utils", "_device_mesh")


class Ddp(Cause):
    loss = "DDP's calls other than its buckets have no cause"
    _DDP = "torch.nn.parallel.distributed"
    join = Code("torch.distributed.algorithms.join")
    join_vote = Code(_DDP, "_check_global_requires_backward_grad_sync")
    join_leader = Code(_DDP, "_find_common_rank")
    joined_reduction = Code(_DDP, "_match_all_reduce_for_bwd_pass")
    start_up = Code(_DDP, "__init__")
    unpickling = Code(_DDP, "__setstate__")
    buffers = Code(_DDP, "_sync_buffers")
    buffers_or_hook = Code(_DDP, "_sync_module_buffers")
    delayed = Code(_DDP, "_delayed_all_reduce_hook")
    python_reducer = Code(_DDP, "compiled_accum_grad_hook")
    before_forward = Code(_DDP, "_pre_forward")
    averaging = Code("torch.distributed.algorithms.model_averaging")
    hooks = Code("torch.distributed.algorithms.ddp_comm_hooks")
    module = Code(_DDP)
    mesh = Field(_DDP, "device_mesh")


class Pipelines(Cause):
    loss = "A pipeline's calls have no cause, stage or microbatch"
    _PACKAGE = "torch.distributed.pipelining"
    forward_sends = Attribute(_PACKAGE + ".stage", "_PipelineStageBase.get_fwd_send_ops")
    forward_receives = Attribute(_PACKAGE + ".stage", "_PipelineStageBase.get_fwd_recv_ops")
    backward_sends = Attribute(_PACKAGE + ".stage", "_PipelineStageBase.get_bwd_send_ops")
    backward_receives = Attribute(_PACKAGE + ".stage", "_PipelineStageBase.get_bwd_recv_ops")
    index = Field(_PACKAGE + ".stage", "stage_index")
    stage = Code(_PACKAGE + ".stage")
    set_up_one = Code(_PACKAGE + ".schedules", "_initialize_stage")
    set_up_several = Code(_PACKAGE + ".schedules", "_initialize_stages")
    batch = Code(_C10D, "batch_isend_irecv", "p2p_op")
    one_by_one = Code(_PACKAGE + ".schedules", "_batch_p2p", "p", since="2.12")
    package = Code(_PACKAGE)


class StageSpans(Feature):
    loss = "A pipeline's forward and backward passes may have no stage or microbatch"
    _STAGE = "torch.distributed.pipelining.stage"
    forward = Code(_STAGE, "forward_one_chunk", "self", "fwd_chunk_id")
    backward = Code(_STAGE, "backward_one_chunk", "self", "bwd_chunk_id")
    backward_of_weights = Code(_STAGE, "backward_weight_one_chunk", "self", "bwd_chunk_id")
    index = Field(_STAGE, "stage_index")


class SetUp(Cause):
    loss = "Calls that torch makes to set itself up have no cause"
    default_group = Code(_C10D, "init_process_group")
    new_group = Code(_C10D, "_new_group_with_tag")
    split_group = Code(_C10D, "split_group")
    mesh = Code(_MESH)
    seed = Code("torch.utils.data.dataloader", "_share_dist_seed")
    dynamo = Code("torch._dynamo.convert_frame")
    inductor = Code("torch._inductor.compile_fx", "_compile_fx_inner")


class Checkpoints(Cause):
    loss = "The calls of torch.distributed.checkpoint have no cause"
    _PACKAGE = "torch.distributed.checkpoint"
    save = Code(_PACKAGE + ".state_dict_saver")
    load = Code(_PACKAGE + ".state_dict_loader")
    state_dict = Code(_PACKAGE + ".state_dict")
    package = Code(_PACKAGE)
    gathering = Code("torch.distributed._state_dict_utils")


class Zero(Cause):
    loss = "ZeroRedundancyOptimizer's calls have no cause"
    _ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
    state_dict = Code(_ZERO, "consolidate_state_dict")
    parameters = Code(_ZERO, "_broadcast_params_from_rank")
    overlapped = Code("torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook", "_broadcast_bucket")
    module = Code(_ZERO)


class SyncBatchNorm(Cause):
    loss = "SyncBatchNorm's calls have no cause"
    function = Attribute("torch.nn.modules._functions", "SyncBatchNorm")
    forward = Code("torch.nn.modules._functions", "forward")
    backward = Code("torch.nn.modules._functions", "backward")


# torch.compile


class CompiledCalls(Cause):
    loss = "Calls from compiled code have no cause"
    dynamo = Code("torch._dynamo")
    compiled_frame = Code("torch._dynamo.eval_frame")
    autograd = Code(_AOT)
    inductor = Code("torch._inductor.output_code")
    last_node = Attribute("torch._C", "_autograd._get_sequence_nr")
    running_node = Attribute("torch._C", "_current_autograd_node")
    node_number = Attribute("torch._C", "_FunctionBase._sequence_nr")


class CompiledLabels(Feature):
    loss = "Calls from compiled code have no redistribution, and have the module and line of its caller"
    _INDUCTOR = "torch._inductor"
    compile = Attribute("torch._dynamo.output_graph", "OutputGraph.call_user_compiler")
    local_scope = Field("torch._dynamo.output_graph", "local_scope")
    global_scope = Field("torch._dynamo.output_graph", "global_scope")
    copied_keys = Attribute("torch.fx.proxy", "_COPY_META_FIELDS")
    current_meta = Attribute("torch.fx.traceback", "get_current_meta")
    keeps_meta = Attribute("torch.fx.traceback", "has_preserved_node_meta")
    save_stack = Attribute("torch.fx.traceback", "format_stack")
    restore_stack = Attribute("torch.fx.traceback", "set_stack_trace")
    without_modes = Attribute("torch._C", "DisableTorchFunction")
    cache_key = Attribute(_AOT + ".autograd_cache", "autograd_cache_key")
    try_cache = Attribute(_AOT + ".autograd_cache", "AOTAutogradCache.try_load")
    look_up = Attribute(_AOT + ".autograd_cache", "AOTAutogradCache._lookup")
    save = Attribute(_AOT + ".autograd_cache", "AOTAutogradCache.save")
    lower = Attribute(_INDUCTOR + ".compile_fx", "_compile_fx_inner")
    write_call = Attribute(
        _INDUCTOR + ".codegen.wrapper", "PythonWrapperCodegen._generate_extern_kernel_alloc_helper"
    )
    generate = Attribute(_INDUCTOR + ".output_code", "CompiledFxGraph.__init__")
    load = Attribute(_INDUCTOR + ".output_code", "CompiledFxGraph.after_deserialization")
    source = Field(_INDUCTOR + ".output_code", "source_code")
    key = Field(_INDUCTOR + ".output_code", "cache_key")
    function = Field(_INDUCTOR + ".output_code", "current_callable")
    operator = Field(_INDUCTOR + ".ir", "op_overload")
    node = Field(_INDUCTOR + ".ir", "fx_node")


# Frameworks


class SpmdTypes(Cause):
    loss = "The transitions of spmd_types are missing, and their calls have no cause"
    plumbing = (
        "spmd_types",
        "torch_remat",
        "torchtitan.distributed.spmd_types",
        "torchtitan.models.base.module",
        "torchtitan.models.common.linear",
    )
    address = Attribute(_C10D, "ProcessGroup._id")
    # The decorator calls what it wraps with *args, which a hook needs.
    redistribute = Attribute("spmd_types._collectives", "redistribute.__wrapped__")
    all_reduce = Attribute("spmd_types._collectives", "all_reduce.__wrapped__")
    all_gather = Attribute("spmd_types._collectives", "all_gather.__wrapped__")
    reduce_scatter = Attribute("spmd_types._collectives", "reduce_scatter.__wrapped__")
    all_to_all = Attribute("spmd_types._collectives", "all_to_all.__wrapped__")
    convert = Attribute("spmd_types._local", "convert.__wrapped__")
    reinterpret = Attribute("spmd_types._local", "reinterpret.__wrapped__")
    parameters = Code("spmd_types._collectives", "redistribute", "x", "axis", "src", "dst", "op_dtype")
    decorator = Code("spmd_types._traceback")
    collectives = Code("spmd_types._collectives")
    dtensor = Code("spmd_types._dtensor")
    thread_state = Attribute("spmd_types._state", "_tls")
    current_mesh = Attribute("spmd_types._state", "_current_mesh_entry")
    mesh_stack = Field("spmd_types._state", "mesh_stack")
    axes = Field("spmd_types._state", "all_names")
    groups = Field("spmd_types._state", "pgs")
    axis = Attribute("spmd_types._mesh_axis", "MeshAxis")
    local_type = Attribute("spmd_types.types", "PerMeshAxisLocalSpmdType")
    shard = Attribute("spmd_types.types", "Shard")


class CompiledSpmdTypes(Feature):
    loss = "Transitions of spmd_types inside compiled code are missing"
    inline = Attribute("torch._dynamo.symbolic_convert", "InliningInstructionTranslator.inline_call_")
    arguments = Field("torch._dynamo.symbolic_convert", "symbolic_locals")
    group_of_axis = Attribute("spmd_types._mesh", "_pg_for_axis")


class DeepSpeed(Feature):
    loss = "DeepSpeed's calls have no detail, and its optimizer's calls may count in the next step"
    plumbing = ("deepspeed",)
    _ENGINE, _ZERO = "deepspeed.runtime.engine", "deepspeed.runtime.zero"
    step = Attribute(_ENGINE, "DeepSpeedEngine._take_model_step")
    priming = Attribute(_ENGINE, "DeepSpeedEngine._configure_optimizer")
    initialize = Code("deepspeed", "initialize")
    partition = Code(_ZERO + ".partition_parameters", "_zero_init_param")
    save = Code(_ENGINE, "save_checkpoint")
    load = Code(_ENGINE, "load_checkpoint")
    experts = Code("deepspeed.moe.sharded_moe")
    sequence = Code("deepspeed.sequence")
    tensor_parallel = Code("deepspeed.module_inject")
    pipeline = Code("deepspeed.runtime.pipe.p2p")
    order_check = Code(_ZERO + ".utils", "assert_ints_same_as_other_ranks")
    norm_2 = Code(_ZERO + ".stage_1_and_2", "get_grad_norm_direct")
    norm_3 = Code(_ZERO + ".stage3", "get_grad_norm_direct")
    norm = Code("deepspeed.runtime.utils", "get_global_norm_of_tensors")
    clip = Code("deepspeed.runtime.utils", "clip_grad_norm_")
    overflow_2 = Code(_ZERO + ".stage_1_and_2", "has_overflow")
    overflow_3 = Code(_ZERO + ".stage3", "has_overflow")
    overflow = Code("deepspeed.runtime.utils", "has_overflow")
    gather_2 = Code("deepspeed.runtime.utils", "all_gather_dp_groups")
    gather_3 = Code(_ZERO + ".partition_parameters")
    reduce_2 = Code(_ZERO + ".stage_1_and_2", "reduce_ipg_grads")
    reduce_3 = Code(_ZERO + ".stage3", "reduce_ready_partitions_and_remove_grads")
    reduce = Code(_ENGINE, "allreduce_gradients")


class Megatron(Feature):
    loss = "Megatron's calls have no detail, and its optimizer's calls may count in the next step"
    _CORE = "megatron.core"
    plumbing = (
        _CORE + ".dist_checkpointing",
        _CORE + ".distributed",
        _CORE + ".optimizer",
        _CORE + ".parallel_state",
        _CORE + ".pipeline_parallel",
        _CORE + ".tensor_parallel",
        _CORE + ".timers",
        _CORE + ".transformer.moe.token_dispatcher",
        _CORE + ".utils",
    )
    chained_step = Attribute(_CORE + ".optimizer.optimizer", "ChainedOptimizer.step")
    mixed_step = Attribute(_CORE + ".optimizer.optimizer", "MixedPrecisionOptimizer.step")
    plain_step = Attribute(_CORE + ".optimizer.optimizer", "FP32Optimizer.step")
    groups = Code(_CORE + ".parallel_state")
    broadcast = Code(_CORE + ".distributed.distributed_data_parallel", "broadcast_params")
    checkpoint = Code(_CORE + ".dist_checkpointing")
    experts = Code(_CORE + ".transformer.moe.token_dispatcher")
    loss_function = Code(_CORE + ".tensor_parallel.cross_entropy")
    data = Code(_CORE + ".tensor_parallel.data")
    mappings = Code(_CORE + ".tensor_parallel")
    gather = Code(_CORE + ".distributed.param_and_grad_buffer", "start_param_sync")
    reduce = Code(_CORE + ".distributed.param_and_grad_buffer", "start_grad_sync")
    finalize = Code(_CORE + ".distributed.finalize_model_grads")
    norm = Code(_CORE + ".optimizer.clip_grads")
    overflow = Code(_CORE + ".optimizer.optimizer", "_unscale_main_grads_and_check_for_nan")
    pipeline = Code(_CORE + ".pipeline_parallel.p2p_communication")
    timers = Code(_CORE + ".timers")


class Transformers(Feature):
    loss = "The calls of transformers have no detail"
    _TRAINER = "transformers.trainer"
    plumbing = (
        _TRAINER,
        "transformers.core_model_loading",
        "transformers.distributed",
        "transformers.integrations.deepspeed",
        "transformers.integrations.fsdp",
        "transformers.integrations.tensor_parallel",
        "transformers.modeling_utils",
        "transformers.trainer_pt_utils",
        "transformers.trainer_seq2seq",
        "transformers.trainer_utils",
        "transformers.training_args",
        "transformers.utils",
    )
    token_count = Code(_TRAINER, "_get_num_items_in_batch")
    checkpoint = Code(_TRAINER, "_save_checkpoint")
    evaluation = Code(_TRAINER, "evaluation_loop")
    logging = Code(_TRAINER, "_maybe_log_save_evaluate")
    operation_count = Code(_TRAINER, "store_flos")
    experts = Code("transformers.distributed.expert_parallel")
    pipeline = Code("transformers.distributed.pipeline_parallel")
    tensor_parallel = Code("transformers.distributed.tensor_parallel")
    mappings = Code("transformers.distributed.parallel_utils")


class Lightning(Feature):
    loss = "Lightning's calls have no detail"
    plumbing = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning")
    _TRAINER = "lightning.pytorch"
    metrics = Code(_TRAINER + ".trainer.connectors.logger_connector.result")
    checkpoint = Code(_TRAINER + ".callbacks.model_checkpoint")
    early_stopping = Code(_TRAINER + ".callbacks.early_stopping")
    signal_check = Code(_TRAINER + ".loops.training_epoch_loop", "_broadcast_sigterm_tensor")
    data_check = Code(_TRAINER + ".utilities.data", "has_len_all_ranks")
    reduce = Code("lightning.fabric.utilities.distributed", "_sync_ddp")
    gather = Code("lightning.fabric.utilities.distributed", "_all_gather_ddp_if_available")


class Torchmetrics(Feature):
    loss = "The calls of torchmetrics have no detail"
    plumbing = ("torchmetrics",)
    gather = Code("torchmetrics.utilities.distributed", "gather_all_tensors")


class Accelerate(Feature):
    loss = "The calls of accelerate have no detail"
    plumbing = ("accelerate",)
    _OPERATIONS = "accelerate.utils.operations"
    random_state = Code("accelerate.utils.random", "synchronize_rng_state")
    data = Code("accelerate.data_loader")
    metrics = Code("accelerate.accelerator", "gather_for_metrics")
    padding = Code(_OPERATIONS, "pad_across_processes")
    gather = Code(_OPERATIONS, "gather")
    reduce = Code(_OPERATIONS, "reduce")
    broadcast = Code(_OPERATIONS, "broadcast")
    barrier = Code("accelerate.state", "wait_for_everyone")


# A fake world


class OfFakeWorld:
    """Only a fake world checks these, and warns of one that is missing."""

    loss: str


class FakeTensors(OfFakeWorld):
    loss = "Calls on meta and fake tensors may not be recorded"
    # Each `_OPERATOR_meta` or `_OPERATOR_native_meta` there is used. These are the ones that DTensor needs.
    all_reduce = Attribute(_FUNCTIONAL, "_all_reduce_meta")
    all_gather = Attribute(_FUNCTIONAL, "_all_gather_into_tensor_native_meta")
    reduce_scatter = Attribute(_FUNCTIONAL, "_reduce_scatter_tensor_native_meta")
    all_to_all = Attribute(_FUNCTIONAL, "_all_to_all_single_meta")
    wait = Attribute(_FUNCTIONAL, "_wait_tensor_meta")
    # torch gives these no kernel for meta tensors, though its functional collectives call them.
    coalesced_all_reduce = Attribute("torch", "ops.c10d.allreduce_coalesced_")
    coalesced_all_gather = Attribute("torch", "ops.c10d.allgather_into_tensor_coalesced_")
    coalesced_reduce_scatter = Attribute("torch", "ops.c10d.reduce_scatter_tensor_coalesced_")


class FakePipelines(OfFakeWorld):
    loss = "A pipeline may not run in a fake world"
    _SCHEDULES, _STAGE = "torch.distributed.pipelining.schedules", "torch.distributed.pipelining.stage"
    schedule = Attribute(_SCHEDULES, "_PipelineSchedule")
    receive = Attribute(_STAGE, "PipelineStage._recv_meta", since="2.12")
    send = Attribute(_STAGE, "PipelineStage._send_meta", since="2.12")
    peer = Attribute(_STAGE, "PipelineStage._resolve_peer_global_rank", since="2.13")
    gradient_shapes = Attribute(_STAGE, "_StageBackwardMeta", since="2.13")
    shapes = Field(_STAGE, "_stage_meta", since="2.13")
    given_shapes = Field(_STAGE, "_user_meta", since="2.13")
    mode = Field(_STAGE, "_inference_mode", since="2.13")
    must_infer = Attribute(_SCHEDULES, "InferenceMode.needs_dynamic", since="2.13")
    inferred = Attribute(_SCHEDULES, "InferenceMode.DYNAMIC", since="2.13")
    given = Attribute(_SCHEDULES, "InferenceMode.STATIC", since="2.13")
    # The schedule's method in which the ranks vote on whether to infer shapes, by its old and new names.
    votes = ("_warmup_p2p", "_initialize_pipeline_distributed_state")


class Required:
    """What a command or function cannot do without. `get()` then raises an error that names the piece."""

    new_group = Attribute(_C10D, "_new_group_with_tag")
    work_of_future = Attribute("torch._C", "_distributed_c10d._create_work_from_future")
    ordered_effect = Attribute("torch._library.effects", "EffectType.ORDERED")
    compile_context = Attribute("torch._guards", "CompileContext.try_get")
    tracing_context = Attribute("torch._guards", "TracingContext.try_get")
    is_fx_tracing = Attribute("torch.fx._symbolic_trace", "is_fx_symbolic_tracing")
    operator_names = Attribute("torch._C", "_dispatch_get_all_op_names")
    fake_work = Attribute("torch._C", "_distributed_c10d.FakeWork")


FEATURES = [kind for kind in (*Feature.__subclasses__(), *Cause.__subclasses__()) if kind is not Cause]
PLUMBING = [module for feature in FEATURES for module in feature.plumbing]
PACKAGES = {"torch", *(module.partition(".")[0] for module in PLUMBING)}
# What is below these is installed separately, so it is no loss if it is absent.
NAMESPACES = ("", "megatron")
# Packages that are also published under a second name, whose pieces are not checked there.
ALIASES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}
