"""The one error that bad input raises."""


class CommtraceError(Exception):
    """A problem that the user can fix. The message is one line, and names the path and the cause."""
