"""accelerate."""

from commtrace.capture.causes.frameworks.framework import Framework
from commtrace.capture.compat.manifest import Accelerate

FRAMEWORK = Framework(
    cause="accelerate",
    feature=Accelerate,
    details={
        Accelerate.random_state: "random state",
        Accelerate.data: "data loading",
        Accelerate.metrics: "metric sync",
        Accelerate.padding: "padding",
        Accelerate.gather: "gather",
        Accelerate.reduce: "reduce",
        Accelerate.broadcast: "broadcast",
        Accelerate.barrier: "barrier",
    },
)
