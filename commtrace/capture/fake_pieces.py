"""Says which of the private names that a fake world relies on this torch lacks."""

import sys

from commtrace.capture.compat.manifest import OfFakeWorld
from commtrace.capture.compat.pieces import LoadedModule, Piece, describe_absence


def warn_of_missing(part: type[OfFakeWorld]) -> None:
    """Call this once its modules are loaded. The job goes on, since it may not need that part."""
    for piece in vars(part).values():
        if isinstance(piece, Piece) and piece.is_expected():
            module = sys.modules.get(piece.module)
            if missing := piece.missing_from(LoadedModule(module)) if module else f"module {piece.module}":
                warn(part, missing)
                return


def warn(part: type[OfFakeWorld], missing: str) -> None:
    print(f"commtrace: {part.loss}: {describe_absence('torch', missing)}.", file=sys.stderr)
