"""How near `commtrace predict` comes to the step that is measured once the change is really made.

    python -m benchmarks.predictions record FOLDER hosts|mock [LAYOUT...]
    python -m benchmarks.predictions evaluate FOLDER

`hosts` needs root and iproute2, and `mock` a CUDA 13 build of torch. Evaluating needs neither, and can be
repeated on one recording. docs/accuracy.md has the method.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from commtrace import cli
from tests.mock_gpu.library import environment as mock_environment
from tests.support.ranks import environment, free_port

_RANKS = 4
_LAYOUTS = ("ddp", "fsdp", "tp", "fsdp_tp", "pp", "pp_fsdp")


@dataclass(frozen=True)
class _Case:
    change: str
    before: str  # the variant whose trace is replayed
    options: str
    after: str  # the variant in which the change was made


_CASES = (
    _Case("Late rank on time", "late", "--no-stragglers", "base"),
    _Case("Slow rank mended", "slow", "--no-stragglers", "base"),
    _Case("Long stage spread", "slow", "--no-stragglers", "spread"),
    _Case("Links twice as fast", "base", "--bandwidth 2", "fast_links"),
    _Case("Exposed call deleted", "base", "--without {exposed_call}", "no_exposed"),
    _Case("Hidden call deleted", "base", "--without {hidden_call}", "no_hidden"),
)


@dataclass(frozen=True)
class Outcome:
    job: str
    change: str
    before_ns: float
    predicted_ns: float
    after_ns: float

    @property
    def error(self):
        return self.predicted_ns / self.after_ns - 1


def record(folder, platform, layouts):
    """Returns the exit status."""
    job = [sys.executable, "-m", "benchmarks._paced_job", folder, platform, *layouts]
    if platform == "hosts":
        hosts = Path(__file__).with_name("hosts")
        return subprocess.run([hosts, str(_RANKS), *job], env=environment()).returncode
    # Not torchrun, which puts each rank in a session of its own, where it loses this command's priority.
    with tempfile.TemporaryDirectory() as meeting_place, contextlib.ExitStack() as cleanup:
        shared = environment(**mock_environment(meeting_place), WORLD_SIZE=str(_RANKS))
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        for rank in range(_RANKS):
            cleanup.callback(subprocess.Popen(job, env=shared | {"RANK": str(rank)}).kill)
        return any(os.wait()[1] for _ in range(_RANKS))


def outcomes(folder):
    """One for each case whose two variants are both in `folder`."""
    for job in sorted(path for path in folder.iterdir() if path.is_dir()):
        for case in _CASES:
            before, after = _rounds(job / case.before), _rounds(job / case.after)
            if before and after:
                predicted_ns = statistics.median(
                    _predict(trace, case.options.format(**measured).split())
                    for trace, measured in before.items()
                )
                yield Outcome(job.name, case.change, _step_ns(before), predicted_ns, _step_ns(after))


def _rounds(variant):
    """What the job measured, by the folder of its trace."""
    return {path.parent: json.loads(path.read_text()) for path in variant.glob("*/measured.json")}


def _step_ns(rounds):
    """The median over steps of the mean over ranks."""
    steps = (step for measured in rounds.values() for step in zip(*measured["steps_ns"], strict=True))
    return statistics.median(map(statistics.mean, steps))


def _predict(trace, options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = cli.main(["predict", str(trace), *options, "--json"])
    if status:
        sys.exit(status)
    return json.loads(output.getvalue())["predicted_step_ns"]


def evaluate(folder):
    found = list(outcomes(folder))
    if not found:
        sys.exit(f"{folder} holds no recordings")
    print("| Job | Change | Before, ms | Predicted, ms | Measured, ms | Error |\n|---|---|---|---|---|---|")
    for one in found:
        times = " | ".join(f"{ns / 1e6:.0f}" for ns in (one.before_ns, one.predicted_ns, one.after_ns))
        print(f"| {one.job} | {one.change} | {times} | {one.error:+.1%} |")
    print()
    for platform in sorted({one.job.partition("-")[0] for one in found}):
        _print_summary(platform, [one for one in found if one.job.startswith(platform)])
    _print_summary("all", found)


def _print_summary(name, found):
    errors = [abs(one.error) for one in found]
    unchanged = [abs(one.before_ns / one.after_ns - 1) for one in found]
    print(
        f"{name}: {len(found)} cases, median error {statistics.median(errors):.1%}, worst {max(errors):.1%}. "
        f"Predicting no change: {statistics.median(unchanged):.1%} and {max(unchanged):.1%}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, evaluating = commands.add_parser("record"), commands.add_parser("evaluate")
    for command in (recording, evaluating):
        command.add_argument("folder", type=Path)
    recording.add_argument("platform", choices=("hosts", "mock"))
    recording.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(_LAYOUTS))
    options = parser.parse_args()
    if options.command == "record":
        if unknown := set(options.layouts) - set(_LAYOUTS):
            parser.error(f"no layout is named {min(unknown)}")
        sys.exit(record(options.folder, options.platform, options.layouts or _LAYOUTS))
    elif not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    else:
        evaluate(options.folder)


if __name__ == "__main__":
    main()
