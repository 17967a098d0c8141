"""Runs tests on an instrumented tracer: python -m tests.sanitizers address|thread [PYTEST ARGUMENTS]"""

import os
import shlex
import shutil
import subprocess
import sys
from unittest import mock

from commtrace.capture.native.build import ensure_built
from tests.sanitizers.reports import faults_in, with_source_lines
from tests.sanitizers.runtimes import RUNTIMES
from tests.support.ranks import ROOT

COMPILER = os.environ.get("CXX", "g++")
# The tests of SIGBUS need the handlers that a job would have.
COMMON_OPTIONS = "handle_sigbus=0 symbolize=0"
SETTINGS = {
    "address": {
        # Python and torch free little at exit.
        "ASAN_OPTIONS": "detect_leaks=0",
        # Python's own pools would hide the use of a freed object.
        "PYTHONMALLOC": "malloc",
    },
    "thread": {
        "TSAN_OPTIONS": (
            "exitcode=0"  # the logs decide
            " suppress_equal_addresses=0"  # a race that is left out must not hide the next at its address
            " detect_deadlocks=0"  # at a fork, Polars' allocator holds more locks than that check can count
        ),
        # Polars' allocator starts threads behind the sanitizer's back, which crashes it.
        "_RJEM_MALLOC_CONF": "background_thread:false",
    },
}


def build(sanitizer, folder):
    # -O0 must come last to count. Optimising the instrumented code takes minutes.
    compiler = shlex.join(["sh", "-c", f'{COMPILER} "$@" -fsanitize={sanitizer} -g1 -O0', "sh"])
    with mock.patch.dict(os.environ, CXX=compiler, COMMTRACE_CACHE=str(folder)):
        library = ensure_built()
    if f"__{RUNTIMES[sanitizer]}_init".encode() not in library.read_bytes():
        sys.exit(f"{library} is not instrumented; delete it")
    return library


def path_of(library):
    return subprocess.check_output([*shlex.split(COMPILER), f"-print-file-name={library}"], text=True).strip()


def environment(sanitizer, folder, logs):
    runtime = RUNTIMES[sanitizer]
    variables = {**os.environ, **SETTINGS[sanitizer], "COMMTRACE_CACHE": str(folder)}
    # Python does not link libstdc++, whose functions the runtime looks up as it starts.
    variables["LD_PRELOAD"] = f"{path_of(f'lib{runtime}.so')} {path_of('libstdc++.so')}"
    # A report counts even if it comes from a rank that is killed, or whose output nobody reads.
    variables[f"{runtime.upper()}_OPTIONS"] += f' {COMMON_OPTIONS} log_path="{logs}/process"'
    return variables


def main(sanitizer, *arguments):
    folder = ROOT / "build/sanitizers" / sanitizer
    library = build(sanitizer, folder)
    logs = folder / "logs"
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir()
    # The runtimes need fixed ranges of addresses, which randomisation can take.
    command = ["setarch", "-R", sys.executable, "-m", "pytest", *arguments]
    status = subprocess.call(command, env=environment(sanitizer, folder, logs))
    faults = list(faults_in(logs, library))
    for fault in faults[:10]:
        print(with_source_lines(fault, library))
    print(f"Faults that the {sanitizer} sanitizer found: {len(faults)}. Its logs are in {logs}")
    return 1 if faults else status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
