"""`commtrace demo`: traces a small tensor-parallel transformer, reports on it and exports it."""

import argparse
import os
import subprocess
import sys
from importlib import resources
from pathlib import Path

from commtrace.capture.native.build import ensure_built
from commtrace.cli._launch import torchrun_command
from commtrace.errors import CommtraceError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default="runs/demo", metavar="DIR", help="default: runs/demo")


def execute(arguments: argparse.Namespace) -> int:
    folder = Path(arguments.output)
    ensure_built()
    script = _copy_job(folder)
    # Both ranks are here, so they need no network, and they share the cores.
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **os.environ}
    status = subprocess.call(
        torchrun_command("2", ["run", f"--output={folder}", str(script)]), env=environment
    )
    if status:
        raise CommtraceError("the demo's job failed; its own output above says why")
    return _commtrace("export", folder, "-o", folder / "demo.pftrace") or _commtrace("report", folder)


def _commtrace(*words: str | Path) -> int:
    return subprocess.call([sys.executable, "-m", "commtrace", *words])


def _copy_job(folder: Path) -> Path:
    """Outside the package its lines count as the user's, and it can be edited. An edited copy stays."""
    source = resources.files("commtrace.demo").joinpath("train.py").read_bytes()
    script = folder / "train.py"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        number = 1
        while script.exists() and script.read_bytes() != source:
            number += 1
            script = folder / f"train_{number}.py"
        script.write_bytes(source)
    except OSError as error:
        raise CommtraceError(f"cannot write to {folder}: {error.strerror}") from error
    return script
