"""transformers: its Trainer, and the parallel styles of its models."""

from commtrace.capture.causes.frameworks.framework import Framework
from commtrace.capture.compat.manifest import Transformers

FRAMEWORK = Framework(
    cause="transformers",
    feature=Transformers,
    details={
        Transformers.token_count: "token count",
        Transformers.checkpoint: "checkpoint",
        Transformers.evaluation: "evaluation",
        Transformers.logging: "logging",
        Transformers.operation_count: "logging",
        Transformers.experts: "expert routing",
        Transformers.pipeline: "pipeline",
        Transformers.tensor_parallel: "tensor-parallel mapping",
        Transformers.mappings: "tensor-parallel mapping",
    },
)
