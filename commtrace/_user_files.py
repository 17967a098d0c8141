"""The rule for which files are the user's. The tracer applies it to calls, and a reader to saved stacks."""

import re
from collections.abc import Iterable

# Code that has no file: the interpreter's own, and what FX generates.
FX_CODE = "<eval_with_key>"
GENERATED = ("<frozen", FX_CODE)
# Inductor names a file after its hash, in a folder named after that hash's start. Its cache can be anywhere.
_INDUCTOR_FILE = re.compile(r"/(\w\w)/c\1[a-z2-7]{49}\.py$")


def is_inductor_file(filename: str) -> bool:
    return _INDUCTOR_FILE.search(filename) is not None


def is_users(filename: str, library_roots: Iterable[str], package_roots: Iterable[str]) -> bool:
    """The nearest root decides, since installed packages can lie inside the standard library's folder."""

    def longest(roots: Iterable[str]) -> int:
        return max((len(root) for root in roots if filename.startswith(root)), default=-1)

    is_generated = filename.startswith(GENERATED) or is_inductor_file(filename)
    return not is_generated and longest(library_roots) <= longest(package_roots)
