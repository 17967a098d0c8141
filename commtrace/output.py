"""Output files that appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from commtrace.errors import CommtraceError

_JOURNAL_MAGIC = b"COMMTRC\n"


@contextmanager
def replacing(path: str | os.PathLike[str], inputs: Iterable[str] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block succeeds. Journals and `inputs` are refused."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".commtrace-{secrets.token_hex(6)}.part"
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device must be written to, not replaced. A folder fails here.
            with open(path, "wb") as file:
                yield file
            return
        if target.exists():
            _check_replaceable(path, inputs)
        with open(draft, "xb") as file:
            yield file
        with suppress(OSError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and not target.parent.exists()
        cause = "its folder does not exist" if missing else error.strerror or error
        raise CommtraceError(f"cannot write {path}: {cause}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _check_replaceable(path: str | os.PathLike[str], inputs: Iterable[str]) -> None:
    # Opened for writing too, because a rename would get past a read-only file's permissions.
    with open(path, "r+b") as file:
        if file.read(len(_JOURNAL_MAGIC)) == _JOURNAL_MAGIC:
            raise CommtraceError(f"cannot write {path}: it is a journal; choose another name")
    if any(os.path.exists(source) and os.path.samefile(source, path) for source in inputs):
        raise CommtraceError(f"cannot write {path}: the run was read from it; choose another name")
