"""Reads the sanitizers' logs, and leaves out the races that lie in uninstrumented code.

ThreadSanitizer cannot see the atomics with which torch, Python and Polars hand objects between threads, so it
takes each such hand-over for a race. Its own suppressions match any frame of a stack, and torch is below
nearly every call of ours, so they would hide our races too.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

_FRAME = re.compile(r"#\d+ .*\((?P<library>\S+)\+(?P<offset>0x\w+)\)")
_ACCESS = re.compile(r"(?im)^  (?:previous )?(?:atomic )?(?:read|write) of size .*\n((?:    .+\n)*)")
# These act for their callers.
_RUNTIMES = "libtsan.", "libstdc++."


def faults_in(folder: Path, library: Path) -> Iterator[str]:
    for log in sorted(folder.iterdir()):
        text = re.sub(r"ThreadSanitizer: reported \d+ warnings", "", log.read_text(errors="replace"))
        for report in re.split(r"(?m)^=+$", text):
            if report.strip() and not _is_a_race_with_others(report, library):
                yield report


def _is_a_race_with_others(report, library):
    is_race = re.search(r"WARNING: ThreadSanitizer: (data race|heap-use-after-free)", report)
    return is_race and any(_maker(stack) not in (library.name, None) for stack in _ACCESS.findall(report))


def _maker(stack):
    """The library that made an access. None if the sanitizer has forgotten the stack."""
    names = (Path(frame["library"]).name for frame in _FRAME.finditer(stack))
    return next((name for name in names if not name.startswith(_RUNTIMES)), None)


def with_source_lines(report: str, library: Path) -> str:
    """The sanitizers' own lookup is slow in torch, and misses libraries that were loaded after its first."""

    def describe(frame):
        if Path(frame["library"]).name != library.name:
            return frame[0]
        command = ["addr2line", "-Cfips", "-e", library, frame["offset"]]
        lines = subprocess.check_output(command, text=True).strip().replace("\n", "\n      ")
        return f"{frame[0].split()[0]} {lines}"

    return _FRAME.sub(describe, report)
