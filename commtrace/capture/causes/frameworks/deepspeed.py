"""DeepSpeed: ZeRO's three stages, and its pipeline, expert, sequence and tensor parallelism."""

from commtrace.capture.causes.frameworks.framework import Framework
from commtrace.capture.compat.manifest import DeepSpeed

FRAMEWORK = Framework(
    cause="deepspeed",
    feature=DeepSpeed,
    details={
        DeepSpeed.initialize: "start-up",
        DeepSpeed.partition: "start-up",
        DeepSpeed.save: "checkpoint",
        DeepSpeed.load: "checkpoint",
        DeepSpeed.experts: "expert routing",
        DeepSpeed.sequence: "sequence parallel",
        DeepSpeed.tensor_parallel: "tensor-parallel mapping",
        DeepSpeed.pipeline: "pipeline",
        DeepSpeed.order_check: "execution order check",
        DeepSpeed.norm_2: "gradient norm",
        DeepSpeed.norm_3: "gradient norm",
        DeepSpeed.norm: "gradient norm",
        DeepSpeed.clip: "gradient norm",
        DeepSpeed.overflow_2: "overflow check",
        DeepSpeed.overflow_3: "overflow check",
        DeepSpeed.overflow: "overflow check",
        DeepSpeed.reduce_2: "gradient reduction",
        DeepSpeed.reduce_3: "gradient reduction",
        DeepSpeed.reduce: "gradient reduction",
        DeepSpeed.gather_2: "parameter gather",
        DeepSpeed.gather_3: "parameter gather",
    },
    steps=(DeepSpeed.step,),
    primings=(DeepSpeed.priming,),
    dimensions_by_caller={DeepSpeed.experts: "ep", DeepSpeed.sequence: "sp"},
)
