"""Tools that show, operator by operator, why a job communicates."""

from commtrace.debug.calls import Call
from commtrace.debug.compare import Comparison, compare_graphs
from commtrace.debug.dispatch_log import dispatch_logging
from commtrace.debug.interpreter import (
    DebugInterpreter,
    run_interpreter_to_node,
    run_interpreter_with_captures,
)
from commtrace.debug.mode import DebugMode
from commtrace.debug.tensor_log import (
    LoggingTensor,
    LoggingTensorMode,
    LoggingTensorReentrant,
    capture_logs,
    capture_logs_with_logging_tensor_mode,
    log_input,
)

__all__ = [
    "Call",
    "Comparison",
    "DebugInterpreter",
    "DebugMode",
    "LoggingTensor",
    "LoggingTensorMode",
    "LoggingTensorReentrant",
    "capture_logs",
    "capture_logs_with_logging_tensor_mode",
    "compare_graphs",
    "dispatch_logging",
    "log_input",
    "run_interpreter_to_node",
    "run_interpreter_with_captures",
]
