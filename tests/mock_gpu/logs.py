"""Reads what the mock wrote into a job's folder."""

import ctypes
import json
import os
from collections import Counter
from pathlib import Path


def logged_calls(folder, rank):
    """A rank's NCCL calls that have ended, in the order of their launch."""
    return sorted(_lines(Path(folder, f"kernels{rank}.jsonl")), key=lambda call: call["launch"])


def calls_logged_since(unix_ns):
    """Inside a rank: those of its calls that were launched since then."""
    calls = logged_calls(os.environ["MOCK_GPU_DIR"], os.environ["RANK"])
    return [call for call in calls if call["launch_ns"] >= unix_ns]


def cuda_calls_so_far():
    """Inside a rank that runs with MOCK_GPU_TALLY=1: its calls, counted by native thread id and name."""
    ctypes.CDLL(None).mockGpuWriteTally()
    lines = _lines(Path(os.environ["MOCK_GPU_DIR"], f"calls{os.environ['RANK']}.jsonl"))
    return Counter({(line["thread"], line["name"]): line["count"] for line in lines})


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
