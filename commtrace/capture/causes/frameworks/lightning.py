"""PyTorch Lightning and Fabric."""

from commtrace.capture.causes.frameworks.framework import Framework
from commtrace.capture.compat.manifest import Lightning

FRAMEWORK = Framework(
    cause="lightning",
    feature=Lightning,
    details={
        Lightning.metrics: "metric sync",
        Lightning.checkpoint: "checkpoint",
        Lightning.early_stopping: "early stopping",
        Lightning.signal_check: "signal check",
        Lightning.data_check: "data check",
        Lightning.reduce: "reduce",
        Lightning.gather: "gather",
    },
)
