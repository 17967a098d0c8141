import hashlib
import os
import sys
from pathlib import Path

import pytest

import commtrace
from tests.capture.helpers import import_extension

_SOURCES = Path(__file__).parent / "extension"


@pytest.fixture(scope="session")
def extension_path(request):
    """A separate extension, built as a user would build one, and kept between runs of the suite."""
    import torch
    from torch.utils import cpp_extension

    files = [*sorted(_SOURCES.iterdir()), Path(commtrace.get_include(), "param_comms.h")]
    key = hashlib.sha256(
        b"".join(map(Path.read_bytes, files)) + f"{torch.__version__} {sys.version}".encode()
    )
    folder = request.config.cache.mkdir(f"extension-{key.hexdigest()[:12]}")
    if not (folder / "callers.so").exists():
        with pytest.MonkeyPatch.context() as patch:
            # torch calls ninja by name.
            patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
            # A sanitizer's runtime is not for the compiler.
            patch.delenv("LD_PRELOAD", raising=False)
            (folder / "lock").unlink(missing_ok=True)
            cpp_extension.load(
                "callers",
                [str(_SOURCES / "callers.cpp")],
                extra_include_paths=[commtrace.get_include()],
                extra_cflags=["-Wall", "-Wextra", "-Werror"],
                build_directory=str(folder),
            )
    return folder / "callers.so"


@pytest.fixture
def extension(extension_path):
    return import_extension(extension_path)


@pytest.fixture
def mesh(fake_world):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (8,), mesh_dim_names=("tp",))
