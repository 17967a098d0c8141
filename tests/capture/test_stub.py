"""The extension's type stub says what the built module has."""

import ast
import re
from pathlib import Path

from commtrace.capture.native import extension
from commtrace.capture.native.loader import load_native


def declared(body, prefix=""):
    """Each name, and for a function its number of parameters."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield node.name, None
            yield from declared(node.body, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            parameters = node.args.posonlyargs + node.args.args + node.args.kwonlyargs
            yield prefix + node.name, None if node.decorator_list or node.args.vararg else len(parameters)
        elif isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            yield prefix + node.target.id, None


def built(owner, prefix=""):
    for name, value in vars(owner).items():
        # pybind11 begins a function's documentation with its signature.
        signature = callable(value) and re.match(rf"{name}\((.*)\) -> ", getattr(owner, name).__doc__ or "")
        is_own_constructor = name == "__init__" and signature and not hasattr(owner, "__members__")
        if not name.startswith("_") or is_own_constructor:
            yield prefix + name, len(re.findall(r"\b\w+: ", signature[1])) if signature else None
            if isinstance(value, type):
                yield from built(value, f"{name}.")


def test_the_stub_has_the_names_and_parameters_of_the_extension():
    stub = ast.parse(Path(extension.__file__).with_suffix(".pyi").read_text())
    assert dict(declared(stub.body)) == dict(built(load_native()))
