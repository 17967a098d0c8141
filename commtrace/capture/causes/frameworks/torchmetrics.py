"""torchmetrics, which gathers each state of a metric to compute it."""

from commtrace.capture.causes.frameworks.framework import Framework
from commtrace.capture.compat.manifest import Torchmetrics

FRAMEWORK = Framework(
    cause="torchmetrics",
    feature=Torchmetrics,
    details={
        Torchmetrics.gather: "metric sync",
    },
)
