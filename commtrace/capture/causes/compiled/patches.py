"""Attaches the labelling to torch's compiler. None of it changes a graph, a kernel or a cache key."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from commtrace.capture.causes.compiled import compilations, inductor, labels, transitions
from commtrace.capture.causes.spmd import is_transition
from commtrace.capture.compat.features import Features
from commtrace.capture.compat.manifest import CompiledCalls, CompiledLabels, CompiledSpmdTypes, SpmdTypes
from commtrace.capture.compat.patches import describe_error
from commtrace.capture.compat.pieces import Attribute
from commtrace.capture.native import extension

# Takes a call's arguments and makes a generator, which runs up to `yield` and is then sent the call's result.
Follower = Callable[..., Any]


def follow_compiler(features: Features) -> None:
    def follow(piece: Attribute, follower: Follower) -> None:
        features.patches(piece.feature).wrap(piece, lambda original: _followed(original, follower, failed))

    def failed(error: Exception) -> None:
        features.note(f"Some calls from compiled code lack their origin: {describe_error(error)}.")

    def follow_functions() -> None:
        for function in torch.autograd.Function.__subclasses__():
            if function.__name__ == "CompiledFunction" and CompiledCalls.autograd.matches(
                function.__module__, ""
            ):
                features.patches(CompiledLabels).hook_function(function.forward, extension.Hook.NODE_FORWARD)

    def compile_captured(output: Any, graph: Any, *_: Any, **__: Any) -> Any:
        compilations.note_origins(graph, output.local_scope, output.global_scope)
        with labels.origins_carried_to_backward(), _copied_keys():
            yield
        follow_functions()

    follow_functions()
    follow(CompiledLabels.compile, compile_captured)
    follow(CompiledLabels.cache_key, _compute_key)
    follow(CompiledLabels.try_cache, _try_cache)
    follow(CompiledLabels.look_up, _look_up)
    follow(CompiledLabels.save, _save)
    follow(CompiledLabels.lower, _lower)
    follow(CompiledLabels.write_call, _write)
    follow(CompiledLabels.generate, _generate)
    follow(CompiledLabels.load, _load)
    # Dynamo may import spmd_types while it is itself half imported, so it is waited for first.
    when_imported = features.patches(CompiledSpmdTypes).when_imported
    when_imported(
        CompiledSpmdTypes.inline.module,
        lambda _: when_imported(
            SpmdTypes.collectives.module, lambda _: follow(CompiledSpmdTypes.inline, _inline)
        ),
    )


@contextlib.contextmanager
def _copied_keys() -> Iterator[None]:
    copied = CompiledLabels.copied_keys.get()
    copied.extend(labels.COPIED_KEYS)
    try:
        yield
    finally:
        for key in labels.COPIED_KEYS:
            copied.remove(key)


def _inline(translator: Any, *_: Any, **__: Any) -> Any:
    if is_transition(translator.f_code):
        yield from transitions.note_transition(translator)


def _compute_key(graph: Any, *_: Any, **__: Any) -> Any:
    key, _lines = yield
    inductor.key_computed(graph, key)


def _try_cache(*_: Any, **__: Any) -> Any:
    try:
        yield
    finally:
        inductor.entry_found(None)


def _look_up(*_: Any, **__: Any) -> Any:
    found = yield
    inductor.entry_found(found[0] if isinstance(found, tuple) else found)


def _save(key: str, entry: Any, *_: Any, **__: Any) -> Any:
    inductor.saving_entry(key, entry)
    yield


def _lower(graph: Any, *_: Any, **__: Any) -> Any:
    with inductor.lowering(graph) as found:
        compiled = yield
    inductor.lowered(compiled, found)


def _write(_wrapper: Any, kernel: Any, arguments: list[str]) -> Any:
    yield
    inductor.call_written(kernel, arguments)


def _generate(compiled: Any, *_: Any, **__: Any) -> Any:
    yield
    inductor.code_generated(compiled)


def _load(compiled: Any, *_: Any, **__: Any) -> Any:
    yield
    inductor.code_loaded(compiled)


def _followed(original: Any, follower: Follower, failed: Callable[[Exception], None]) -> Any:
    def start(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A generator of its own, so that a changed signature fails only where it is resumed."""
        yield from follower(*arguments, **keywords)

    def resume(steps: Any, value: Any) -> None:
        try:
            steps.send(value)
        except StopIteration:
            pass
        except Exception as error:
            failed(error)

    @functools.wraps(original)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        steps = start(arguments, keywords)
        try:
            extension.call_uninterrupted(resume, steps, None)
            result = original(*arguments, **keywords)
            extension.call_uninterrupted(resume, steps, result)
            return result
        finally:
            extension.call_uninterrupted(steps.close)

    return followed
