"""An ideal ring, whose times are known exactly, and nccl-tests' output for it."""

from commtrace.analysis.network import saved
from commtrace.analysis.network.curves import Measurement, curves_of

SIZES = [1 << power for power in range(10, 29, 2)]
PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}


def share(op, ranks):
    return PASSES[op] * (ranks - 1) / ranks if op in PASSES else 1


def ring_ns(op, ranks, size, bytes_per_ns=100):
    return 4000 + 1000 * PASSES.get(op, 1) * (ranks - 1) + size * share(op, ranks) / bytes_per_ns


def ring(ops, shapes, bytes_per_ns=100):
    return curves_of(
        Measurement(op, ranks, hosts, size, ring_ns(op, ranks, size, bytes_per_ns))
        for op in ops
        for ranks, hosts in shapes
        for size in SIZES
    )


def save(path, curves):
    path.write_text(saved.to_text(curves, {}))
    return path


def nccl_output(op, ranks=8, hosts=1, *, old=False, checked=True, program=None):
    """`old` has the columns of releases that print `redop` and `root` only where they are used."""
    reduces, rooted = "reduce" in op or op == "send", op in ("broadcast", "reduce")
    lines = [f"# Collective test starting: {program}"] if program else []
    lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 268435456 step: 4(factor)", "# Using devices"]
    group = "" if old else " Group  0"
    lines += [
        f"#  Rank {rank:2}{group} Pid {900 + rank:6} on node-{rank * hosts // ranks} device  0 [0x07] GPU"
        for rank in range(ranks)
    ]
    lines.append("#       size         count      type   redop    root     time   algbw   busbw #wrong")
    for size in SIZES:
        time = ring_ns(op, ranks, size) / 1e3
        redop = "sum" if reduces else "" if old else "none"
        root = "0" if rooted else "" if old else "-1"
        rate = size / time / 1e3
        figures = f"{time:9.2f} {rate:7.2f} {rate * share(op, ranks):7.2f}"
        wrong = "N/A" if not checked else "2e-07" if old else "0"
        in_place = "N/A" if op in ("all_to_all", "send") else wrong
        lines.append(
            f"{size:12} {size // 4:12} float {redop:>7} {root:>7} {figures} {wrong} {figures} {in_place}"
        )
    return "\n".join([*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 41.2", ""])
