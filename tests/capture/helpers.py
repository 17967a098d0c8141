import functools
import importlib.util
import inspect
import json
import os
import resource
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tests.sanitizers.runtimes import FORKED_THREADS, OWN_MEMORY, skip_if_sanitized


def next_line(offset=1):
    """The `source` of the line that follows the caller's."""
    caller = inspect.currentframe().f_back
    return f"{caller.f_code.co_filename}:{caller.f_lineno + offset}"


def line_with(text, function):
    """The `source` of the one line of `function` that holds `text`."""
    lines, first = inspect.getsourcelines(function)
    (index,) = (index for index, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{first + index}"


def rows(tracer, *columns, **where):
    """Those columns of the collectives that match, as tuples; or whole rows, as dicts."""
    table = tracer.run.collectives
    table = table.filter(**where) if where else table
    return table.select(columns).rows() if columns else table.to_dicts()


def profiler_events(profile):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    return sorted((event for event in events if event.get("ph") == "X"), key=lambda event: event["ts"])


def named(events, prefix):
    return [event for event in events if event["name"].startswith(prefix)]


@functools.cache
def import_extension(path):
    spec = importlib.util.spec_from_file_location("callers", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def communicate(calls):
    tensor = torch.ones(1)
    for _ in range(calls):
        dist.all_reduce(tensor)


def in_forked_child(action):
    """Returns its exit status."""
    skip_if_sanitized(FORKED_THREADS, ["thread"])
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            action()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def resident_bytes():
    skip_if_sanitized(OWN_MEMORY)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
