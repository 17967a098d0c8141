"""Fits the presets to public timings of NCCL: python benchmarks/network_presets.py FOLDER

FOLDER holds the `nccl_perf.parquet` of each system in ai-dynamo/aiconfigurator, named as `h100_*.parquet`.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

from commtrace.analysis.network import saved
from commtrace.analysis.network.curves import Curve, Measurement, Shape
from commtrace.analysis.network.sources import PRESET_FOLDER

# That of one GPU in NVIDIA's DGX system of each kind. The timings are all from within one host.
LINKS = {"a100": "200Gbit", "h100": "400Gbit", "h200": "400Gbit", "b200": "400Gbit"}
# A curve is straight between these sizes. They lie closest where NCCL changes protocol.
KNOTS = 2.0 ** np.array([9, 17, 20, 21, 22, 23, 24, 26, 29])
ELEMENT_BYTES = {"half": 2, "int8": 1}


def public_timings(folder, name, dtype="half"):
    """The timings, by default in the precision that training sends, and where they come from."""
    table = pl.read_parquet(next(Path(folder).glob(f"{name}_*.parquet"))).filter(nccl_dtype=dtype)
    rows = table.select("op_name", "num_gpus", "message_size", "latency").iter_rows()
    timings = [
        Measurement(op.replace("alltoall", "all_to_all"), ranks, 1, ELEMENT_BYTES[dtype] * count, 1e6 * ms)
        for op, ranks, count, ms in rows
    ]
    return timings, f"{table['device'][0]} with NCCL {table['version'][0]}"


def fit(timings):
    """For each operation and group size, the times at the knots with the least squares of relative error."""
    curves = []
    for op, ranks in sorted({(each.op, each.ranks) for each in timings}):
        sizes, times = np.array([each[3:] for each in timings if each[:2] == (op, ranks)]).T
        weights = np.array([np.interp(sizes, KNOTS, unit) for unit in np.eye(len(KNOTS))]).T
        fitted = np.linalg.lstsq(weights / times[:, None], np.ones(len(times)), rcond=None)[0]
        curves.append(Curve(op, Shape(ranks, 1), KNOTS, np.array([float(f"{time:.3g}") for time in fitted])))
    return curves


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for name, link in LINKS.items():
        timings, system = public_timings(sys.argv[1], name)
        source = f"Fitted to the timings of {system} in github.com/ai-dynamo/aiconfigurator (Apache-2.0)"
        (PRESET_FOLDER / f"{name}.json").write_text(
            saved.to_text(fit(timings), {"source": source, "link": link})
        )
