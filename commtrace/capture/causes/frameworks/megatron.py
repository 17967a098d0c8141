"""Megatron Core."""

from commtrace.capture.causes.frameworks.framework import Framework
from commtrace.capture.compat.manifest import Megatron

FRAMEWORK = Framework(
    cause="megatron",
    feature=Megatron,
    details={
        Megatron.groups: "start-up",
        Megatron.broadcast: "start-up",
        Megatron.checkpoint: "checkpoint",
        Megatron.experts: "expert routing",
        Megatron.loss_function: "cross entropy",
        Megatron.data: "data broadcast",
        Megatron.mappings: "tensor-parallel mapping",
        Megatron.gather: "parameter gather",
        Megatron.reduce: "gradient reduction",
        Megatron.finalize: "gradient reduction",
        Megatron.norm: "gradient norm",
        Megatron.overflow: "overflow check",
        Megatron.pipeline: "pipeline",
        Megatron.timers: "timers",
    },
    steps=(Megatron.chained_step, Megatron.mixed_step, Megatron.plain_step),
    dimensions_by_description={
        "CONTEXT_PARALLEL_GROUP": "cp",
        "DATA_PARALLEL_GROUP": "dp",
        "DATA_PARALLEL_GROUP_WITH_CP": "dp_cp",
        "EXPERT_DATA_PARALLEL_GROUP": "edp",
        "EXPERT_MODEL_PARALLEL_GROUP": "ep",
        "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "etp_ep",
        "EXPERT_TENSOR_PARALLEL_GROUP": "etp",
        "MODEL_PARALLEL_GROUP": "tp_pp",
        "PIPELINE_MODEL_PARALLEL_GROUP": "pp",
        "TENSOR_MODEL_PARALLEL_GROUP": "tp",
    },
)
