"""Tells the user's code from torch, commtrace, the standard library and the plumbing of parallelism."""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder

import torch
import typing_extensions

import commtrace
from commtrace._user_files import is_users
from commtrace.capture.compat import manifest

TORCH_ROOT = os.path.dirname(torch.__file__) + os.sep
COMMTRACE_ROOT = os.path.dirname(commtrace.__file__) + os.sep

_skipped = list(manifest.PLUMBING)


def skip(packages: Iterable[str]) -> None:
    """Takes more packages or modules for plumbing. Lines that the tracer has met stay as they are."""
    _skipped.extend(packages)
    is_user_file.cache_clear()


def library_roots() -> list[str]:
    # torch's deprecated names go through a wrapper in typing_extensions.
    return [TORCH_ROOT, COMMTRACE_ROOT, os.path.dirname(os.__file__) + os.sep, typing_extensions.__file__]


def plumbing_roots() -> list[str]:
    return [path for module in _skipped for path in _paths_of(module)]


@functools.lru_cache(maxsize=4096)
def module_of(filename: str) -> str:
    """The dotted name of a file in one of the manifest's packages. Otherwise the empty string."""
    for package in manifest.PACKAGES:
        for folder in _paths_of(package):
            if filename.startswith(folder):
                path = filename[len(folder) :].removesuffix(".py").replace(os.sep, ".")
                return f"{manifest.ALIASES.get(package, package)}.{path}".removesuffix(".__init__")
    return ""


def _paths_of(module: str) -> list[str]:
    """Its file, or its folders. It imports nothing. The job may yet do so from beyond today's path."""
    package, *inside = module.split(".")
    spec = getattr(sys.modules.get(package), "__spec__", None) or _find_on_path(package)
    if spec is None or spec.submodule_search_locations is None:
        return [spec.origin] if spec and spec.origin and spec.has_location and not inside else []
    return [path for folder in spec.submodule_search_locations if (path := _existing(folder, *inside))]


@functools.cache
def _find_on_path(package: str) -> ModuleSpec | None:
    return PathFinder.find_spec(package)


@functools.cache
def _existing(*parts: str) -> str | None:
    path = os.path.abspath(os.path.join(*parts))
    return next(filter(os.path.exists, (path + os.sep, path + ".py")), None)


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


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    return is_users(filename, library_roots() + plumbing_roots(), package_roots())


def is_standard_file(filename: str) -> bool:
    in_library = filename.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen"))
    return in_library and not filename.startswith(tuple(package_roots()))
