"""Compiles the mock, and gives the environment that loads it into a job."""

import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
from pathlib import Path

from filelock import FileLock

_SOURCES = Path(__file__).parent
# torch opens the driver by this name, and then gets the library that is already loaded.
_NAME = "libcuda.so.1"
_FLAGS = ["-std=c++20", "-O1", "-g", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}"]


def environment(folder):
    """For the processes of one job, which meet and keep their logs in `folder`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    return {
        # A sanitizer's runtime must stay first.
        "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {built()}".strip(),
        "MOCK_GPU_DIR": str(Path(folder).resolve()),
        # The mock runs neither cuBLASLt nor Triton.
        "DISABLE_ADDMM_CUDA_LT": "1",
        "TORCHDYNAMO_DISABLE": "1",
    }


@functools.cache
def built():
    """The library's path. It is compiled once for each state of its sources and of CUDA's types."""
    includes = _header_folders()
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for path in [includes[0] / "driver_types.h", *_sources("*.h"), *_sources("*.cpp")]:
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = cache / "commtrace-mock-gpu" / digest.hexdigest()[:16] / _NAME
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if not library.exists():
            _compile(library, includes)
    return library


def _compile(library, includes):
    unfinished = library.with_name("unfinished")
    command = [*shlex.split(os.environ.get("CXX", "g++")), *_FLAGS, *(f"-isystem{path}" for path in includes)]
    # One translation unit, because parsing the standard headers is most of the work.
    unit = "".join(f'#include "{path}"\n' for path in _sources("*.cpp"))
    command += ["-x", "c++", "-", "-o", unfinished]
    # A sanitizer's runtime is not for the compiler.
    subprocess.run(command, input=unit, text=True, check=True, env={**os.environ, "LD_PRELOAD": ""})
    unfinished.replace(library)


def _sources(pattern):
    return sorted(_SOURCES.glob(pattern))


def _header_folders():
    """Those of torch's own CUDA runtime come first. They lack crt/, which Triton's wheel has."""
    folders = [
        *(Path(package, "cu13/include") for package in _package_folders("nvidia")),
        *(Path(package, "backends/nvidia/include") for package in _package_folders("triton")),
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
    ]
    found = [folder for folder in folders if (folder / "driver_types.h").exists()]
    if not found:
        raise FileNotFoundError("the mock GPU needs CUDA 13's headers; install a CUDA 13 build of torch")
    return found


def _package_folders(name):
    spec = importlib.util.find_spec(name)
    return spec.submodule_search_locations if spec else []
