"""What DebugMode adds to a call, beside what torch's DebugMode adds with the same things recorded.

    python benchmarks/debug_mode.py [--rounds N]

The target is at most half. The exit status is 1 if a call misses it.
"""

import argparse
import sys
from contextlib import nullcontext
from functools import partial

from _calls import standard_calls
from _timing import ROUNDS, median_microseconds
from rich.console import Console
from rich.table import Column, Table
from torch.utils._debug_mode import DebugMode as TorchDebugMode

from commtrace import DebugMode

TARGET = 0.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    rounds = parser.parse_args().rounds
    numbers = (Column(name, justify="right") for name in ("Plain", "commtrace adds", "torch adds", "Ratio"))
    table = Table("Call", "Functions", *numbers, title="Microseconds a call", box=None)
    ratios = []
    with standard_calls() as calls:
        for functions in (True, False):
            variants = {
                "plain": nullcontext,
                "ours": partial(DebugMode, record_torchfunction=functions),
                # By default torch's also records outputs and profiler scopes, which ours does not.
                "torch": partial(
                    TorchDebugMode,
                    record_torchfunction=functions,
                    record_output=False,
                    record_profiler_context=False,
                ),
            }
            for name, call in calls.items():
                times = median_microseconds(call, variants, rounds)
                ours, theirs = times["ours"] - times["plain"], times["torch"] - times["plain"]
                ratios.append(ours / theirs)
                cells = (f"{value:.1f}" for value in (times["plain"], ours, theirs))
                table.add_row(name, "yes" if functions else "no", *cells, f"{ratios[-1]:.2f}")
    Console(width=100).print(table)
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
