"""Where tracing's added time goes, by library, from Linux's `perf`.

    python benchmarks/overhead_profile.py

The same work runs traced and untraced in turns, under two thread names. The samples' difference is the cost.
"""

import collections
import ctypes
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext

from _calls import standard_calls
from _steps import tensor_parallel

import commtrace

ROUNDS = 150
PR_SET_NAME = 15
PLACES = {
    "_native": "commtrace",
    "libpython": "Python",
    "python": "Python",
    "libtorch": "torch",
    "libc10": "torch",
    "[kernel": "the kernel",
}


def name_thread(name: str) -> None:
    ctypes.CDLL(None).prctl(PR_SET_NAME, name.encode(), 0, 0, 0)


def profile(title: str, call: Callable[[], object], repeats: int) -> None:
    call()
    gc.collect()
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/perf.data"
        perf = subprocess.Popen(["perf", "record", "-q", "-F", "20000", "-o", data, "-p", str(os.getpid())])
        time.sleep(1)
        for name, variant in [("plain", nullcontext), ("traced", commtrace.trace)] * ROUNDS:
            with variant():
                for label, count in (("warm-up", repeats // 2), (name, repeats)):
                    name_thread(label)
                    for _ in range(count):
                        call()
                name_thread("between")
        perf.send_signal(signal.SIGINT)
        perf.wait()
        report = subprocess.check_output(
            ["perf", "report", "-q", "-i", data, "-F", "sample,comm,dso"], text=True
        )
    samples: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for count, name, library, *_ in map(str.split, filter(str.strip, report.splitlines())):
        samples[name][next((PLACES[key] for key in PLACES if library.startswith(key)), "the rest")] += int(
            count
        )
    total = samples["plain"].total()
    shares = (
        f"{place} {(count - samples['plain'][place]) / total:+.1%}"
        for place, count in sorted(samples["traced"].items())
    )
    print(f"{title}: {', '.join(shares)}")


if __name__ == "__main__":
    if shutil.which("perf") is None:
        sys.exit("This needs `perf`, which Debian has in linux-perf.")
    with standard_calls() as calls:
        profile("mm with an implicit gather", calls["mm with an implicit gather"], 400)
    with tensor_parallel() as step:
        profile("tp_sp.py step", step, 6)
