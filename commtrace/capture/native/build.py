"""Compiles the native tracer against the installed torch.

torch's own extension builder is not used: its cache ignores torch's version, its lock outlives a killed
build, and it needs ninja on the PATH. Nothing here imports torch, so `run` can build before the job does.
"""

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from commtrace.errors import CommtraceError

_PACKAGE = Path(__file__).resolve().parents[2]
# Between two collectives Python evicts our code from the processor's caches, so each indirection is a miss.
_DIRECT_CALLS = ["-fvisibility=hidden", "-fno-plt", "-fno-semantic-interposition"]
_FLAGS = ["-O2", "-fPIC", *_DIRECT_CALLS, "-Wall", "-Wextra", "-DNDEBUG"]


def source_folder() -> Path:
    installed = _PACKAGE / "csrc"
    return installed if installed.is_dir() else _PACKAGE.parent / "csrc"


def library_name() -> str:
    """Differs for every source tree, torch build and Python, so that a stale library is never loaded."""
    torch = torch_folder()
    digest = hashlib.sha256(" ".join([*_FLAGS, sys.version]).encode())
    digest.update((torch / "version.py").read_bytes())
    # Builds from source can share a version.
    digest.update(
        str([path.stat().st_size for path in sorted(torch.glob("lib/lib*torch_[cp][py]*.so"))]).encode()
    )
    for path in _sources("*.h", "*.c", "*.cpp"):
        digest.update(path.read_bytes())
    return f"_native_{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def ensure_built() -> Path:
    """The library's path. Many processes may ask at once: one compiles, and the rest wait for it."""
    name = library_name()
    cache = _cache_folder()
    for ready in (_PACKAGE / name, cache / name):
        if ready.exists():
            return ready

    from filelock import FileLock

    compiler = _find_compiler()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # The kernel releases this lock when its holder dies.
        with FileLock(cache / f"{name}.lock"):
            if not (cache / name).exists():
                _say("compiling the native tracer for this torch; it takes a minute or two, once")
                compile_library(cache / name, compiler)
    except OSError as error:
        if error.errno is None:  # not the system's, but such as a signal handler's TimeoutError
            raise
        raise CommtraceError(
            f"cannot build in {cache}: {error.strerror or error}; set COMMTRACE_CACHE to a writable folder"
        ) from error
    return cache / name


def compile_library(target: Path, compiler: list[str] | None = None) -> None:
    compiler = compiler or _find_compiler()
    torch = torch_folder()
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise CommtraceError(f"{python_headers} has no Python.h; install your Python's headers (python3-dev)")
    includes = [f"-I{source_folder()}"]
    for folder in (torch / "include", torch / "include/torch/csrc/api/include", python_headers):
        includes += ["-isystem", str(folder)]
    libraries = [
        f"-L{torch / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
        "-ltorch",
        "-ltorch_python",
        "-ldl",
        "-pthread",
    ]

    # A killed build's compiler may still be writing, so each build has a folder of its own.
    for stale in target.parent.glob(f"{target.name}.*.tmp"):
        shutil.rmtree(stale, ignore_errors=True)
    scratch = target.with_name(f"{target.name}.{os.getpid()}.tmp")
    scratch.mkdir()
    try:
        # One translation unit, because parsing torch's headers is most of the work.
        unit = scratch / "native.cpp"
        parts = [path.relative_to(source_folder()) for path in _sources("*.cpp")]
        unit.write_text("".join(f'#include "{part}"\n' for part in parts))
        objects = []
        for source in _sources("*.c"):
            objects.append(str(scratch / f"{source.stem}.o"))
            _run([*compiler, *_FLAGS, *includes, "-x", "c", "-c", str(source), "-o", objects[-1]], target)
        output = scratch / target.name
        command = [*compiler, "-std=c++20", *_FLAGS, *includes, str(unit), *objects, *libraries]
        _run([*command, "-shared", "-Wl,-Bsymbolic-functions", "-o", str(output)], target)
        output.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _run(command: list[str], target: Path) -> None:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode == 0 and not result.stderr:
        return
    log = target.with_name(f"{target.name}.log")
    log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
    if result.returncode != 0:
        raise CommtraceError(
            f"{command[0]} could not compile the native tracer (it needs GCC 11 or Clang 16); see {log}"
        )
    _say(f"the compiler gave warnings; see {log}")


def _sources(*patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in source_folder().rglob(pattern))


def torch_folder() -> Path:
    if sys.platform != "linux":
        raise CommtraceError(f"tracing needs Linux, not {sys.platform}; runs can be read anywhere")
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise CommtraceError(
            "tracing needs torch, which is not installed; install the torch that your job uses"
        )
    return Path(spec.origin).parent


def _cache_folder() -> Path:
    if chosen := os.environ.get("COMMTRACE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "commtrace")


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for candidate in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(candidate[0]):
            return candidate
    tried = f"CXX is {chosen[0]}" if chosen else "tried c++, g++ and clang++"
    raise CommtraceError(
        f"no C++ compiler found ({tried}); tracing compiles once, so install g++ or set CXX to a compiler"
    )


def _say(message: str) -> None:
    print(f"commtrace: {message}", file=sys.stderr, flush=True)
