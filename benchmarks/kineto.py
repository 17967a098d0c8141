"""Loading torch.profiler traces and computing their overlap, beside HolisticTraceAnalysis (HTA).

HTA is no dependency of commtrace, so give it an environment of its own:

    python -m venv hta && hta/bin/pip install HolisticTraceAnalysis==0.5.0 .
    hta/bin/python benchmarks/kineto.py speed TRACES
    python benchmarks/kineto.py memory TRACES

TRACES is a folder of traces with NCCL kernels, such as tests/data/nccl_parser_config in HTA's repository.
`memory` repeats the events of its first file to make a large trace, and needs that much temporary space.
"""

import argparse
import gzip
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commtrace.analysis.graph.overlap import overlap
from commtrace.tables.reader import read

# The kernel's own figure for this program. `ru_maxrss` would count the parent's memory too.
_MEASURE = """
import sys
from commtrace.analysis.graph.overlap import overlap
from commtrace.tables.reader import read
tables = read(sys.argv[1])
overlap(tables)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(tables.collectives.height, int(peak.split()[1]) * 1024)
"""


def speed(folder: Path, rounds: int) -> None:
    try:
        from hta.trace_analysis import TraceAnalysis
    except ImportError:
        sys.exit("This needs HTA: pip install HolisticTraceAnalysis==0.5.0")
    logging.disable(logging.CRITICAL)

    def ours() -> list[float]:
        return overlap(read(folder))["overlap_percent"].round(2).to_list()

    def theirs() -> list[float]:
        table = TraceAnalysis(trace_dir=str(folder)).get_comm_comp_overlap(visualize=False)
        return table.sort_values("rank")["comp_comm_overlap_pctg"].tolist()

    tools = {"commtrace": ours, "HTA": theirs}
    answers = {name: tool() for name, tool in tools.items()}
    times: dict[str, list[float]] = {name: [] for name in tools}
    for _ in range(rounds):
        for name, tool in tools.items():
            start = time.perf_counter()
            tool()
            times[name].append(time.perf_counter() - start)
    for name in tools:
        print(f"{name:10} {statistics.median(times[name]):7.3f} s   overlap % by rank: {answers[name]}")
    ratio = statistics.median(hta / own for own, hta in zip(*times.values(), strict=True))
    print(f"commtrace is {ratio:.1f} times as fast (median of {rounds} rounds, imports left out)")
    if answers["commtrace"] != answers["HTA"]:
        sys.exit("The answers differ.")


def memory(folder: Path, size: int) -> None:
    data = min(folder.glob("*.json*")).read_bytes()
    trace = json.loads(gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "large.json")
        _write_repeated(trace, path, size)
        size, start = path.stat().st_size, time.perf_counter()
        calls, peak = map(int, subprocess.check_output([sys.executable, "-c", _MEASURE, path]).split())
    print(f"{size / 1e9:.2f} GB with {calls:,} collectives: {time.perf_counter() - start:.1f} s")
    print(f"peak memory {peak / 1e9:.2f} GB, {peak / size:.2f} times the file's size")


def _write_repeated(trace: dict, path: Path, size: int) -> None:
    """Each copy of the events comes later and has new ids, as in a longer profile."""
    events = [event for event in trace.pop("traceEvents") if "ts" in event]
    times = [event["ts"] for event in events]
    period = int(max(times) - min(times)) + 10**6
    with path.open("w") as file:
        opening = json.dumps(trace)[:-1] + ', "traceEvents": ['
        while file.tell() < size:
            file.write(opening + json.dumps(events)[1:-1])
            opening = ", "
            for event in events:
                event["ts"] = round(event["ts"] + period, 3)
                for key in {"correlation", "External id"} & event.get("args", {}).keys():
                    event["args"][key] += 10**7
        file.write("]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("traces", type=Path)
    parser.add_argument("--rounds", type=int, default=7, help="for speed (default: 7)")
    parser.add_argument("--gigabytes", type=float, default=1.0, help="for memory (default: 1)")
    arguments = parser.parse_args()
    if arguments.what == "speed":
        speed(arguments.traces, arguments.rounds)
    else:
        memory(arguments.traces, int(arguments.gigabytes * 1e9))


if __name__ == "__main__":
    main()
