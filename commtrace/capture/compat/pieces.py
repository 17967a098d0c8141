"""The kinds of entry in the manifest, and how each is looked for in the code that the job has loaded."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

from commtrace.errors import CommtraceError


class Feature:
    """Something that the tracer can do without. Its class attributes are the pieces that it needs."""

    loss: ClassVar[str]  # begins the note that says it is off
    is_on: ClassVar[bool] = True
    # Packages and modules that only pass on what a model asks for, as torch's own parallel styles do. Blaming
    # them would put every layer's communication on one line, which the user cannot change.
    plumbing: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def all_pieces(cls) -> list["Piece"]:
        return [piece for piece in vars(cls).values() if isinstance(piece, Piece)]

    @classmethod
    def pieces(cls) -> list["Piece"]:
        """Those that this release of torch should have."""
        return [piece for piece in cls.all_pieces() if piece.is_expected()]


class Piece:
    """`since` is the first release of torch that has it."""

    feature: type[Feature]

    def __init__(self, module: str, name: str = "", *, since: str = "0") -> None:
        self.module = module
        self.name = name
        self._since = _release(since)

    def __set_name__(self, owner: type[Feature], _: str) -> None:
        self.feature = owner

    def __str__(self) -> str:
        return f"{self.module}.{self.name}" if self.name else self.module

    def is_expected(self) -> bool:
        return self._since <= _release(sys.modules["torch.version"].__version__)

    def missing_from(self, module: "LoadedModule") -> str | None:
        """What the module lacks, in words."""
        raise NotImplementedError


class Attribute(Piece):
    """A value that the tracer reads, calls or replaces. Its name may be dotted."""

    def missing_from(self, module: "LoadedModule") -> str | None:
        return str(self) if self._find(self.name) is None else None

    def get(self) -> Any:
        value = self._find(self.name)
        if value is None:
            raise CommtraceError(describe_absence(self.module, str(self)))
        return value

    def owner(self) -> Any:
        """The class or module that holds it."""
        return self._find(self.name.rpartition(".")[0])

    def _find(self, path: str) -> Any:
        names = path.split(".") if path else ()
        return functools.reduce(
            lambda owner, name: getattr(owner, name, None), names, sys.modules.get(self.module)
        )


class Field(Piece):
    """An attribute of instances. None is at hand, so it is enough that the module's code still names it."""

    def missing_from(self, module: "LoadedModule") -> str | None:
        is_named = self.name in module.names or any(self.name in code.co_names for code in module.codes)
        return None if is_named else f"attribute {self.name} in {self.module}"


class Code(Piece):
    """Frames that the tracer knows on a stack, and the local variables that it reads from them.

    They are those of any function of that name in the module, or without a name all in the module or package.
    """

    def __init__(self, module: str, name: str = "", *variables: str, since: str = "0") -> None:
        super().__init__(module, name, since=since)
        self.variables = variables

    def matches(self, module: str, function: str) -> bool:
        return self.name in ("", function) and is_within(module, self.module)

    def missing_from(self, module: "LoadedModule") -> str | None:
        if not self.name:
            return None
        codes = [code for code in module.codes if code.co_name == self.name]
        if not codes:
            # Another library's wrapper may hide the function.
            return None if self.name in module.names else f"function {self.name} in {self.module}"
        lacking = min((self._lacking_from(code) for code in codes), key=len)
        return f"variable {lacking[0]} in {self.name}() of {self.module}" if lacking else None

    def _lacking_from(self, code: CodeType) -> list[str]:
        # Before Python 3.12, a comprehension's variables are those of a nested function.
        found = {name for part in with_nested(code) for name in variables_of(part)}
        return [name for name in self.variables if name not in found]


class LoadedModule:
    """Its live functions, not its file: those are what will run."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    @functools.cached_property
    def names(self) -> set[str]:
        return {name for owner in namespaces_of(self._module) for name in vars(owner)}

    @functools.cached_property
    def codes(self) -> list[CodeType]:
        return [code for function in functions_of(self._module) for code in with_nested(function.__code__)]


def namespaces_of(module: ModuleType) -> list[Any]:
    """The module and its own classes. torch gives some of those another module's name."""

    def is_own(owner: type) -> bool:
        files = {value.__code__.co_filename for value in vars(owner).values() if type(value) is FunctionType}
        return owner.__module__ == module.__name__ or vars(module).get("__file__") in files

    # By type, since isinstance() would wake a lazy module.
    classes = [value for value in list(vars(module).values()) if issubclass(type(value), type)]
    return [module, *filter(is_own, classes)]


def functions_of(module: ModuleType) -> Iterator[FunctionType]:
    for member in [member for owner in namespaces_of(module) for member in vars(owner).values()]:
        function = member.__func__ if type(member) in (staticmethod, classmethod) else member
        if type(function) is FunctionType and type(inner := inspect.unwrap(function)) is FunctionType:
            yield inner


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def variables_of(code: CodeType) -> tuple[str, ...]:
    return (*code.co_varnames, *code.co_cellvars, *code.co_freevars)


def is_within(module: str, *packages: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def describe_absence(module: str, what: str) -> str:
    package = module.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    return f"{package} {version}".strip() + f" has no {what}"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])
