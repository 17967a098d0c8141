"""commtrace's analysis of production jobs, in the format of ByteDance-Seed/StragglerAnalysis.

    python -m benchmarks.production_traces FOLDER

For each trace-NAME.parquet it prints a JSON line. `slowdown` is the recorded step over the step without
stragglers, `ranks` are those that a report lists as `stragglers`, and `kinds` are its slowdowns, worst first.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import _bytedance
from commtrace.analysis.graph.model import build_graph
from commtrace.analysis.graph.replay import replay
from commtrace.analysis.join.ranks import join_ranks
from commtrace.analysis.slowdowns import find_slowdowns, stragglers_of, without_stragglers
from commtrace.errors import CommtraceError


def analyse(path):
    graph = build_graph(join_ranks(_bytedance.read(path)))
    slowdowns = find_slowdowns(graph)
    (steps,) = replay(graph, [without_stragglers(graph)])
    return {
        "name": path.stem.removeprefix("trace-"),
        "slowdown": round(steps["recorded_ns"].sum() / steps["predicted_ns"].sum(), 3),
        "ranks": sorted({row["rank"] for row in stragglers_of(slowdowns)}),
        "kinds": list(dict.fromkeys(slowdown.kind for slowdown in slowdowns)),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(argv).folder
    paths = sorted(folder.glob("trace-*.parquet"))
    if not paths:
        sys.exit(f"{folder} holds no trace-NAME.parquet")
    try:
        for path in paths:
            print(json.dumps(analyse(path)), flush=True)
    except CommtraceError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
