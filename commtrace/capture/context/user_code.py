"""Tells the user's code from torch, commtrace, the standard library and the plumbing of parallelism."""

import functools
import os
import re
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder

import torch
import typing_extensions

import commtrace
from commtrace.capture.compat import manifest

TORCH_ROOT = os.path.dirname(torch.__file__) + os.sep
COMMTRACE_ROOT = os.path.dirname(commtrace.__file__) + os.sep

# Code that has no file: the interpreter's own, and what FX generates.
FX_CODE = "<eval_with_key>"
_GENERATED = ("<frozen", FX_CODE)
# Inductor names a file after its hash, in a folder named after that hash's start. Its cache can be anywhere.
_INDUCTOR_FILE = re.compile(r"/(\w\w)/c\1[a-z2-7]{49}\.py$")

# Code outside torch that only passes on what a model asks for, as torch's own parallel styles do. Blaming it
# would put every layer's communication on one line. Each is a package and a path in it.
_PLUMBING = (
    ("spmd_types", ""),
    ("torch_remat", ""),
    ("torchtitan", "distributed/spmd_types.py"),
    ("torchtitan", "models/base/module.py"),
    ("torchtitan", "models/common/linear/"),
)


def library_roots() -> list[str]:
    # torch's deprecated names go through a wrapper in typing_extensions.
    roots = [TORCH_ROOT, COMMTRACE_ROOT, os.path.dirname(os.__file__) + os.sep, typing_extensions.__file__]
    return roots + [folder + path for package, path in _PLUMBING if (folder := folder_of(package))]


def folder_of(package: str) -> str | None:
    """It does not import the package. The job may yet do so from a folder that is not on the path now."""
    spec = getattr(sys.modules.get(package), "__spec__", None) or _find_on_path(package)
    if spec is None or spec.origin is None or not spec.submodule_search_locations:
        return None
    return os.path.dirname(spec.origin) + os.sep


@functools.lru_cache(maxsize=4096)
def module_of(filename: str) -> str:
    for package in manifest.PACKAGES:
        folder = folder_of(package)
        if folder and filename.startswith(folder):
            path = filename[len(folder) :].removesuffix(".py").replace(os.sep, ".")
            return f"{package}.{path}".removesuffix(".__init__")
    return ""


@functools.cache
def _find_on_path(package: str) -> ModuleSpec | None:
    return PathFinder.find_spec(package)


@functools.cache
def package_roots() -> list[str]:
    """Folders of installed packages. Some lie inside the standard library's."""
    standard = os.path.dirname(os.__file__)
    folders = {
        sysconfig.get_path("purelib"),
        *site.getsitepackages(),
        os.path.join(standard, "site-packages"),
    }
    return sorted(folder + os.sep for folder in folders if folder.startswith(standard))


def is_inductor_file(filename: str) -> bool:
    return _INDUCTOR_FILE.search(filename) is not None


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    def longest(roots: list[str]) -> int:
        return max((len(root) for root in roots if filename.startswith(root)), default=-1)

    is_generated = filename.startswith(_GENERATED) or is_inductor_file(filename)
    return not is_generated and longest(library_roots()) <= longest(package_roots())


def is_standard_file(filename: str) -> bool:
    in_library = filename.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen"))
    return in_library and not filename.startswith(tuple(package_roots()))
