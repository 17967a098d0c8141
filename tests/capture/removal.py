"""Takes a piece of the manifest out of the loaded torch, as a release that renamed it would."""

import sys
from types import CodeType

from commtrace.capture.compat.pieces import Attribute, Field, functions_of, namespaces_of


def renamed(code, old, *fields):
    def rename(value):
        if isinstance(value, tuple):
            return tuple(map(rename, value))
        return f"{old}_2" if value == old else value

    constants = [
        renamed(part, old, *fields) if isinstance(part, CodeType) else part for part in code.co_consts
    ]
    return code.replace(
        co_consts=tuple(constants), **{field: rename(getattr(code, field)) for field in fields}
    )


def rename_variable(patch, function, old):
    code = renamed(function.__code__, old, "co_varnames", "co_cellvars", "co_freevars")
    patch.setattr(function, "__code__", code)


def remove(patch, piece, variable=None):
    """`patch` is a MonkeyPatch, which puts it back."""
    module = sys.modules[piece.module]
    if isinstance(piece, Attribute):
        owner, name = piece.owner(), piece.name.rpartition(".")[2]
        if isinstance(getattr(type(owner), name, None), property):
            patch.delattr(type(owner), name)
        elif owner.__class__ is type and not owner.__flags__ & 1 << 9:  # a built-in type cannot be changed
            patch.delattr(module, piece.name.partition(".")[0])
        else:
            patch.setattr(owner, name, None)
    elif variable:
        for function in set(functions_of(module)):
            rename_variable(patch, function, variable)
    elif piece.name:
        field = "co_names" if isinstance(piece, Field) else "co_name"
        for function in set(functions_of(module)):
            patch.setattr(function, "__code__", renamed(function.__code__, piece.name, field))
        for owner in namespaces_of(module):
            if piece.name in vars(owner):
                patch.delattr(owner, piece.name)
    else:
        patch.delitem(sys.modules, piece.module)
        patch.setattr(sys.modules[piece.module.rpartition(".")[0]], "__path__", [])
