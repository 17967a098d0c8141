"""How well the public timings can be predicted at all: python benchmarks/network_floor.py FOLDER

FOLDER is as for network_accuracy.py. These fits see the answers, which the model never does.
"""

import sys

import numpy as np
from network_accuracy import SMALLEST, errors, print_row, vidur_timings
from network_presets import LINKS, public_timings

from commtrace.analysis.network.curves import bus_factor, curves_of
from commtrace.analysis.network.model import Network

GROUPS = (4, 8, 2)


def times_of(folder, dtype):
    """By system, operation, ranks and bytes."""
    return {
        (name, each.op, each.ranks, each.bytes): each.time_ns
        for name in LINKS
        for each in public_timings(folder, name, dtype)[0]
    }


def in_hindsight(times, neighbours_of):
    """The errors of the least-squares blend, in logarithms, of the timings around each case."""
    rows = []
    for (name, op, ranks, size), time in times.items():
        around = [times.get((name, op, *each)) for each in neighbours_of(ranks, size)]
        if size >= SMALLEST and around and all(around):
            rows.append([time, np.e, *around])
    wanted, known = np.log(rows)[:, 0], np.log(rows)[:, 1:]
    return abs(np.exp(known @ np.linalg.lstsq(known, wanted, rcond=None)[0] - wanted) - 1)


def main(folder):
    half, int8 = times_of(folder, "half"), times_of(folder, "int8")
    print("| With the answers in view | Cases | Median | 90th percentile |\n|---|---|---|---|")
    # These two reduce nothing, so the type of their elements makes no difference.
    repeats = [key for key in half if key[1] in ("all_gather", "all_to_all") and key[3] >= SMALLEST]
    repeats = [abs(int8[key] / half[key] - 1) for key in repeats if key in int8]
    print_row("The same transfer, measured twice", repeats)
    sizes = in_hindsight(half, lambda ranks, size: [(ranks, size * times) for times in (1 / 8, 1 / 2, 2)])
    print_row("A size, from the best blend of three sizes around it", sizes)
    for wanted in GROUPS:

        def other_groups(ranks, size, wanted=wanted):
            others = [other for other in GROUPS if other != ranks == wanted]
            return [(other, size * times) for other in others for times in (1 / 2, 1, 2)]

        label = f"Groups of {wanted}, from the best blend of three sizes of each other group"
        print_row(label, in_hindsight(half, other_groups))
    across = vidur_timings(folder, hosts=2)
    whole = Network("whole", curves_of(across))
    print_row("Two hosts, with nothing left out", [row[0] for row in errors(whole, across)])
    for curve in whole.curves:
        rate = curve.bytes[-1] * bus_factor(curve.op, curve.shape.ranks) / curve.time_ns[-1]
        print(f"With {curve.shape.on_a_host:g} on each of two hosts, the bus bandwidth is {rate:.1f} GB/s.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
