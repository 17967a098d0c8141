"""Attaches the labelling to torch's compiler. None of it changes a graph, a kernel or a cache key."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from commtrace.capture.causes.compiled import compilations, inductor, labels, transitions
from commtrace.capture.causes.spmd import is_transition
from commtrace.capture.compat.patches import Patches
from commtrace.capture.compat.torch_internals import require
from commtrace.capture.native import extension

_AOT = "torch._functorch._aot_autograd."

# Takes a call's arguments and makes a generator, which runs up to `yield` and is then sent the call's result.
Follower = Callable[..., Any]


def follow_compiler(patches: Patches) -> None:
    def follow(module: str, path: str, follower: Follower) -> None:
        patches.when_imported(module, lambda imported: _wrap(patches, imported, path, follower))

    def follow_functions() -> None:
        for function in torch.autograd.Function.__subclasses__():
            if function.__name__ == "CompiledFunction" and function.__module__.startswith(_AOT):
                patches.follow_node(function.forward)

    def compile_captured(output: Any, graph: Any, *_: Any, **__: Any) -> Any:
        compilations.note_origins(graph, output.local_scope, output.global_scope)
        with labels.origins_carried_to_backward(), _copied_keys():
            yield
        follow_functions()

    follow_functions()
    follow("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", compile_captured)
    patches.when_imported(
        "spmd_types._collectives",
        lambda _: follow(
            "torch._dynamo.symbolic_convert", "InliningInstructionTranslator.inline_call_", _inline
        ),
    )
    follow(_AOT + "autograd_cache", "autograd_cache_key", _compute_key)
    follow(_AOT + "autograd_cache", "AOTAutogradCache.try_load", _try_cache)
    follow(_AOT + "autograd_cache", "AOTAutogradCache._lookup", _look_up)
    follow(_AOT + "autograd_cache", "AOTAutogradCache.save", _save)
    follow("torch._inductor.compile_fx", "_compile_fx_inner", _lower)
    follow(
        "torch._inductor.codegen.wrapper", "PythonWrapperCodegen._generate_extern_kernel_alloc_helper", _write
    )
    follow("torch._inductor.output_code", "CompiledFxGraph.__init__", _generate)
    follow("torch._inductor.output_code", "CompiledFxGraph.after_deserialization", _load)


@contextlib.contextmanager
def _copied_keys() -> Iterator[None]:
    copied = require(torch, "fx.proxy._COPY_META_FIELDS")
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


def _wrap(patches: Patches, module: Any, path: str, follower: Follower) -> None:
    original = require(module, path)
    class_name, _, name = path.rpartition(".")
    owner = require(module, class_name) if class_name else module

    @functools.wraps(original)
    def followed(*arguments: Any, **keywords: Any) -> Any:
        steps = _start(follower, arguments, keywords)
        try:
            extension.call_uninterrupted(_resume, steps, None)
            result = original(*arguments, **keywords)
            extension.call_uninterrupted(_resume, steps, result)
            return result
        finally:
            extension.call_uninterrupted(steps.close)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    patches.replace(owner, name, staticmethod(followed) if is_static else followed)


def _start(follower: Follower, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A generator of its own, so that a changed signature fails only where it is resumed."""
    yield from follower(*arguments, **keywords)


def _resume(steps: Any, value: Any) -> None:
    try:
        steps.send(value)
    except StopIteration:
        pass
    except Exception as error:
        _warn(f"{type(error).__name__}: {error}".partition("\n")[0])


@functools.cache
def _warn(reason: str) -> None:
    print(
        f"commtrace: warning: code compiled by torch {torch.__version__} will lack some causes: {reason}",
        file=sys.stderr,
    )
