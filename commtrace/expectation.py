"""Budgets for communication, in users' tests."""

from types import TracebackType

from commtrace.analysis.totals.budget import breaches, parse_limits
from commtrace.api import Tracer
from commtrace.errors import CommtraceError
from commtrace.report.budget import describe


def expect(**limits: float | None) -> "_Expectation":
    """Raise an AssertionError after a `with` in which this rank did not communicate as expected.

        with commtrace.expect(all_gather=2, implicit=0, max_bytes=1 << 20):
            model(x)

    The names are those of the `op` column, `calls` for all of them together, `bytes`, and `implicit` for
    implicit redistributions that communicate. A number is exact, unless its name begins with `max_`, which
    makes it a ceiling. What is not named is not limited. The `with` gives the tracer, as `trace` does.
    """
    return _Expectation(limits)


class _Expectation:
    def __init__(self, limits: dict[str, float | None]) -> None:
        self._limits = parse_limits(limits)
        self._tracer = Tracer(stall_after=0)

    def __enter__(self) -> Tracer:
        return self._tracer.__enter__()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True  # pytest then points at the user's `with`
        self._tracer.__exit__(kind, error, traceback)
        if error is not None:
            return
        run = self._tracer.run
        if run._tables.ranks.filter(state="closed", dropped_collectives=0, lost_collectives=0).is_empty():
            raise CommtraceError(f"expect() cannot count, since calls are missing: {' '.join(run.notes)}")
        if found := list(breaches(run.collectives, run.redistributions, self._limits)):
            raise AssertionError(describe(found))
