"""Names and creates a journal's file, and describes the process for its header."""

import collections
import hashlib
import json
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path

from commtrace._version import __version__
from commtrace.capture.context.user_code import library_roots, package_roots, plumbing_roots

_PROCESS_FIELD_SIZE = 3072

_opened: collections.Counter[tuple[int, Path, bool]] = collections.Counter()


def create_journal(folder: Path, rank: int | None) -> tuple[Path, int]:
    """A new, empty file and its descriptor. It never takes the place of another."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{_rank_label(rank)}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    number = 0
    while True:
        path = folder / f"{stem}-{number}.ctj"
        try:
            return path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            number += 1


def rename_for_rank(path: Path, rank: int) -> Path:
    """The name is only a courtesy, since readers trust the header, so a failure leaves it as it is."""
    renamed = path.with_name(f"{_rank_label(rank)}-{path.name.partition('-')[2]}")
    try:
        return path if renamed.exists() else path.rename(renamed)
    except OSError:
        return path


def describe_process(folder: Path, torch_version: str, labels: Mapping[str, object]) -> str:
    """What a reader needs to tell this run from others in the folder, since ranks never agree on a name."""
    # A command's journals are counted apart from those of the job's own traces, which ranks may sit out.
    series = os.getpid(), folder, bool(labels)
    parent = None if labels.get("is_root") else labels.get("command")
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    ranks_per_host = os.environ.get("LOCAL_WORLD_SIZE", "")
    max_restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "")
    job = [os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")]
    process = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "torch": torch_version,
        "commtrace": __version__,
        "clock": _clock_name(),
        "job": ":".join(job)[:300] if any(job) else "",
        # torchrun makes a folder for each launch, and within it one for each attempt and rank.
        "launcher": _short_hash(error_file.rsplit("/", 3)[0]) if error_file else parent,
        "attempt": int(attempt) if attempt.isdecimal() else 0,
        "max_restarts": int(max_restarts) if max_restarts.isdecimal() else None,
        "agent": _agent() if max_restarts else None,
        "ranks_per_host": int(ranks_per_host) if ranks_per_host.isdecimal() else None,
        "ordinal": _opened[series],
        "process_start_ns": time.time_ns() - _process_age_ns(),
        **labels,
    }
    _opened[series] += 1
    roots = {"library_roots": library_roots(), "package_roots": package_roots()}
    plumbing = plumbing_roots()
    prefix = os.path.commonpath(plumbing) if plumbing else ""
    more_roots = {"plumbing_prefix": prefix, "plumbing_roots": [path[len(prefix) :] for path in plumbing]}
    choices = map(json.dumps, (process | roots | more_roots, process | roots))
    return next((text for text in choices if len(text) < _PROCESS_FIELD_SIZE), json.dumps(process))


def _rank_label(rank: int | None) -> str:
    return "rank" if rank is None else f"rank{rank}"


def _short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _clock_name() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        boot = socket.gethostname()
    namespace = Path("/proc/self/ns/time")
    return _short_hash(boot + (os.readlink(namespace) if namespace.exists() else ""))


def _agent() -> str | None:
    """torchrun starts each worker in a session of its own, so it is the parent of the session's leader."""
    try:
        pid = int(_status_fields(os.getsid(0))[1])
        return f"{pid}:{int(_status_fields(pid)[19])}"
    except (OSError, ValueError, IndexError):
        return None


def _status_fields(pid: int | str) -> list[bytes]:
    """From the third on. The second is the program's name, which may hold spaces."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def _process_age_ns() -> int:
    try:
        ticks = int(_status_fields("self")[19])
        uptime = float(Path("/proc/uptime").read_text().split()[0])
    except (OSError, ValueError, IndexError):
        return 0
    return max(0, int((uptime - ticks / os.sysconf("SC_CLK_TCK")) * 1e9))
