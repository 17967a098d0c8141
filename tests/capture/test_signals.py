"""Whatever a signal handler raises reaches the job, wherever in the tracer's Python the signal comes."""

import contextlib
import gc
import importlib
import linecache
import shutil
import signal
import sys
import threading
import uuid
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import commtrace
from commtrace.capture import journal_file
from commtrace.capture.causes.compiled import compilations
from commtrace.capture.compat.patches import Patches
from commtrace.capture.context.user_code import COMMTRACE_ROOT
from commtrace.capture.native import extension
from commtrace.debug.formatting import format_arguments
from tests.capture.helpers import next_line, rows


class Preempted(Exception):
    pass


# The standard library catches the last two, in linecache and in getattr().
KINDS = [KeyboardInterrupt, TimeoutError, AttributeError]


@pytest.fixture(autouse=True)
def no_gc_callbacks():
    """Hypothesis leaves one behind, and Python ignores whatever is raised in it."""
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    yield
    gc.callbacks[:] = callbacks


@contextlib.contextmanager
def handler_raising(kind):
    def handler(*arguments):
        del arguments
        raise kind("from the handler")

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


def signal_in_a_new_function(job, visited):
    """Sends the signal as the job enters a function that has had none yet: ours, or one that ours calls."""
    sent = []

    def watch(frame, event, _):
        code = frame.f_code
        is_ours = any(
            each and each.f_code.co_filename.startswith(COMMTRACE_ROOT) for each in (frame, frame.f_back)
        )
        # The callbacks of weak containers are called from whatever frees the object.
        is_callback = (
            code.co_filename.endswith(("/weakref.py", "/_weakrefset.py")) and "remove" in code.co_name
        )
        if event == "call" and (is_ours or is_callback) and code not in visited:
            visited.add(code)
            sent.append(code)
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    raised = None
    try:
        sys.setprofile(watch)
        job()
    except BaseException as error:
        raised = error
    finally:
        sys.setprofile(None)
    return sent, raised


def modules():
    nn.Sequential(nn.Identity())(1)


def collectives():
    dist.all_reduce(torch.ones(1), group=dist.new_group([0, 1]))


def redistributions():
    mesh = init_device_mesh("cpu", (8,), mesh_dim_names=("tp",))
    DTensor.from_local(torch.ones(1, 8), mesh, [Shard(0)]).full_tensor()


def optimizers():
    class Own(torch.optim.SGD):
        def step(self):
            dist.barrier()

    Own([torch.ones(1, requires_grad=True)]).step()


def fsdp():
    with torch.no_grad():
        fully_shard(nn.Linear(8, 8), mesh=init_device_mesh("cpu", (8,)))(torch.ones(8))


@pytest.mark.parametrize(
    ("job", "kind"),
    [(collectives, kind) for kind in KINDS]
    + [(job, Preempted) for job in (modules, redistributions, optimizers, fsdp)],
)
def test_the_job_gets_the_exception_and_tracing_goes_on(fake_world, capfd, job, kind):
    job()
    visited, sent = set(), True
    with handler_raising(kind):
        while sent:
            with commtrace.trace() as tracer:
                linecache.clearcache()
                sent, raised = signal_in_a_new_function(job, visited)
                line = next_line()
                dist.broadcast(torch.ones(1), 0)
            assert repr(raised) == repr(kind("from the handler") if sent else None), sent
            assert rows(tracer, "source", "cause", op="broadcast") == [(line, "user")]
    assert len(visited) > 10
    assert "commtrace" not in capfd.readouterr().err


@pytest.mark.parametrize("kind", [Preempted, RuntimeError, TypeError])
def test_debug_mode_loses_no_exception_while_it_formats_arguments(kind):
    arguments = torch.ones(3), [nn.Parameter(torch.ones(2)), 1], {"key": slice(1)}
    visited, sent = set(), True
    with handler_raising(kind):
        while sent:
            sent, raised = signal_in_a_new_function(lambda: format_arguments(arguments, None), visited)
            assert repr(raised) == repr(kind("from the handler") if sent else None), sent
    assert len(visited) > 5


def test_a_trace_that_is_interrupted_as_it_begins_is_not_left_open(monkeypatch):
    def signalling(original):
        return lambda *arguments: (signal.raise_signal(signal.SIGUSR1), original(*arguments))[1]

    before = dict(vars(torch.optim.Optimizer))
    monkeypatch.setattr(journal_file, "create_journal", signalling(journal_file.create_journal))
    with handler_raising(TimeoutError), pytest.raises(TimeoutError):
        commtrace.trace().__enter__()
    assert dict(vars(torch.optim.Optimizer)) == before


def test_removing_a_temporary_folder_loses_no_exception(monkeypatch):
    with commtrace.trace() as tracer:
        folder = tracer._recording.path.parent
    # Python would ignore the exception in the finalizers of other tests' garbage.
    gc.collect()
    remove = shutil.rmtree
    monkeypatch.setattr(
        "shutil.rmtree", lambda path, **_: (signal.raise_signal(signal.SIGUSR1), remove(path))
    )
    with handler_raising(Preempted), pytest.raises(Preempted):
        del tracer
        gc.collect()
    assert not folder.exists()


def test_no_callback_is_left_on_what_the_job_frees(fake_world):
    with commtrace.trace():
        mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
        module = nn.Identity()
        module(DTensor.from_local(torch.ones(1), mesh["tp"], [Shard(0)]).full_tensor())
        references = [
            each for held in (mesh, module, mesh.get_group("tp")) for each in weakref.getweakrefs(held)
        ]
    assert references
    assert [reference for reference in references if reference.__callback__] == []


def test_labelling_compiled_code_loses_no_exception(fake_world, monkeypatch):
    monkeypatch.setattr(compilations, "note_origins", lambda *_: signal.raise_signal(signal.SIGUSR1))
    # Dynamo makes its own error of any Exception that comes while it compiles.
    with commtrace.trace(), handler_raising(Preempted), pytest.raises(Exception, match="from the handler"):
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))


def test_patching_a_module_as_it_is_imported_loses_no_exception(tmp_path, monkeypatch):
    name, steps = f"late_{uuid.uuid4().hex}", []
    (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    patches = Patches(steps.append)
    patches.when_imported(name, lambda _: (signal.raise_signal(signal.SIGUSR1), steps.append("patched")))
    with handler_raising(commtrace.CommtraceError), pytest.raises(commtrace.CommtraceError):
        importlib.import_module(name)
    patches.undo()
    assert steps == ["patched"]


def test_another_thread_in_the_tracer_does_not_hold_signals():
    inside, done = threading.Event(), threading.Event()
    thread = threading.Thread(
        target=extension.call_uninterrupted, args=(lambda: (inside.set(), done.wait()),)
    )
    thread.start()
    inside.wait()
    try:
        with handler_raising(Preempted), pytest.raises(Preempted):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        done.set()
        thread.join()
