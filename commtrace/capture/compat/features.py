"""Checks the manifest as the job imports each module, and turns off the features that cannot work."""

import functools
import sys
from collections import defaultdict
from importlib.machinery import PathFinder
from types import ModuleType

from commtrace.capture.compat import manifest
from commtrace.capture.compat.patches import Patches
from commtrace.capture.compat.pieces import Feature, LoadedModule, Piece, describe_absence
from commtrace.capture.native import extension


class Features:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._patches: dict[type[Feature], Patches] = {}
        for feature in manifest.FEATURES:
            feature.is_on = True
            self._patches[feature] = Patches(functools.partial(self.turn_off, feature))
        self._checks = Patches(lambda reason: self.note(f"commtrace could not check torch's code: {reason}."))
        self.when_imported = self._checks.when_imported
        self.on_undo = self._checks.on_undo
        self._check_below("", [piece for feature in manifest.FEATURES for piece in feature.pieces()])

    def patches(self, feature: type[Feature]) -> Patches:
        """They are taken back if it is turned off, and none is made afterwards."""
        return self._patches[feature]

    def turn_off(self, feature: type[Feature], reason: str) -> None:
        if feature.is_on:
            feature.is_on = False
            self._patches[feature].undo()
            self.note(f"{feature.loss}: {reason}.")

    def note(self, text: str) -> None:
        """For the traces that are open, and for those that open later."""
        if text not in self.notes:
            self.notes.append(text)
            extension.note(text)

    def undo(self) -> None:
        for patches in (self._checks, *self._patches.values()):
            patches.undo()

    def _check_below(self, package: str, pieces: list[Piece]) -> None:
        """Goes down one level at each import, so that a module which has moved is missed by its package."""
        by_child = defaultdict(list)
        depth = len(package.split(".")) if package else 0
        for piece in pieces:
            by_child[".".join(piece.module.split(".")[: depth + 1])].append(piece)
        for child, own in by_child.items():
            if package not in manifest.NAMESPACES and not _exists(child, package):
                for piece in own:
                    self.turn_off(piece.feature, describe_absence(child, f"module {child}"))
            elif child in manifest.NAMESPACES or _is_half_imported(child):
                self._check_below(child, [piece for piece in own if piece.module != child])
            else:
                self.when_imported(child, functools.partial(self._check, child, own))

    def _check(self, name: str, pieces: list[Piece], module: ModuleType) -> None:
        loaded = LoadedModule(module)
        for piece in pieces:
            if piece.module == name and (missing := piece.missing_from(loaded)):
                self.turn_off(piece.feature, describe_absence(name, missing))
        self._check_below(name, [piece for piece in pieces if piece.module != name])


def _exists(module: str, package: str) -> bool:
    folders = getattr(sys.modules[package], "__path__", [])
    return module in sys.modules or PathFinder.find_spec(module, folders) is not None


def _is_half_imported(module: str) -> bool:
    """Tracing can begin when the job first imports torch, which may be at the top of any module."""
    return getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False)
