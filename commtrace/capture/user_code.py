"""Tells the user's code, which is all but torch, commtrace and the standard library, from the rest."""

import functools
import os
import site
import sysconfig

import torch
import typing_extensions

TORCH_ROOT = os.path.dirname(torch.__file__) + os.sep
COMMTRACE_ROOT = os.path.dirname(os.path.dirname(__file__)) + os.sep

# Code that has no file: the interpreter's own, and what FX generates.
_GENERATED = ("<frozen", "<eval_with_key>")


@functools.cache
def library_roots() -> list[str]:
    # torch's deprecated names go through a wrapper in typing_extensions.
    return [TORCH_ROOT, COMMTRACE_ROOT, os.path.dirname(os.__file__) + os.sep, typing_extensions.__file__]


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


def is_user_file(filename: str) -> bool:
    def longest(roots: list[str]) -> int:
        return max((len(root) for root in roots if filename.startswith(root)), default=-1)

    return not filename.startswith(_GENERATED) and longest(library_roots()) <= longest(package_roots())


def is_standard_file(filename: str) -> bool:
    in_library = filename.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen"))
    return in_library and not filename.startswith(tuple(package_roots()))
