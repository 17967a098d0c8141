"""What a failed call's error says: that its rank gave up, that a peer was lost, or neither."""

import polars as pl

from commtrace.analysis.problems.problem import Call

# The last is the tracer's own, for a call that NCCL's watchdog ended.
_GIVING_UP = ("timed out", "timeout", "failed to pass", "aborted before it had finished")
_NETWORK = ("connect", "peer", "socket", "pipe", "remote", "network", "transport", "abort", "nccl error")

IS_NETWORK_ERROR = pl.col("error").cast(pl.String).str.to_lowercase().str.contains_any(list(_NETWORK))


def is_timeout(error: str | None) -> bool:
    return any(words in (error or "").lower() for words in _GIVING_UP)


def is_refused(call: Call) -> bool:
    """Whether it failed with an error that speaks of neither time nor the network, and so of no peer."""
    error = (call["error"] or "").lower()
    return call["status"] == "failed" and bool(error) and not any(w in error for w in _GIVING_UP + _NETWORK)


def is_broken(call: Call) -> bool:
    """It failed, and neither because its own rank gave up on it nor because the backend refused it."""
    return call["status"] == "failed" and not is_timeout(call["error"]) and not is_refused(call)
