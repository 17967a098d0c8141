"""The journal under hard conditions: kills, forks, full disks, size limits and reused folders."""

import ctypes
import faulthandler
import gc
import mmap
import os
import re
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commtrace
from commtrace.capture import describer
from commtrace.tables.reader import read
from tests.capture.helpers import communicate, in_forked_child, line_with, next_line, resident_bytes, rows

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=[True, False], ids=["mapped", "unmapped"])
def mapped(request, monkeypatch):
    monkeypatch.setenv("COMMTRACE_MMAP", str(int(request.param)))
    return request.param


def test_a_killed_rank_leaves_its_last_call(fake_world, tmp_path, mapped):
    def die_in_a_call():
        with commtrace.trace(tmp_path):
            communicate(1000)
            assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == mapped
            with commtrace.record_param_comms(name="last"):
                # Without a mapping, the last few milliseconds are lost.
                time.sleep(0 if mapped else 1)
                os.kill(os.getpid(), signal.SIGKILL)

    assert in_forked_child(die_in_a_call) == -signal.SIGKILL
    tables = read(tmp_path)
    assert tables.collectives["status"].to_list() == ["done"] * 1000 + ["pending"]
    assert tables.ranks["state"].to_list() == ["open"]


def test_a_forked_worker_writes_nothing_to_its_parents_journal(fake_world, mapped):
    def work():
        communicate(500)
        tracer.__exit__(None, None, None)

    with commtrace.trace() as tracer:
        communicate(1)
        assert in_forked_child(work) == 0
        communicate(1)
    assert rows(tracer, "seq") == [(0,), (1,)]


@pytest.mark.parametrize(("room", "traces_some"), [(300_000, True), (1000, False)])
def test_a_full_disk_stops_the_tracing_with_one_warning(
    fake_world, tmp_path, capfd, mapped, room, traces_some
):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with commtrace.trace(tmp_path):
            communicate(5000)
        sys.stderr.flush()

    assert in_forked_child(fill_the_disk) == 0
    (warning,) = capfd.readouterr().err.splitlines()
    assert str(tmp_path) in warning and "File too large" in warning and "the job goes on" in warning
    if traces_some:
        run = commtrace.load(tmp_path)
        assert 1000 < run.collectives.height < 5000
        assert any("File too large" in note for note in run.notes)


@pytest.mark.parametrize("calls_after", [0, 5000])
@pytest.mark.parametrize("with_faulthandler", [False, True])
def test_a_truncated_journal_stops_the_tracing_with_one_warning(
    fake_world, tmp_path, capfd, mapped, calls_after, with_faulthandler
):
    def truncate_and_go_on():
        faulthandler.disable()
        with commtrace.trace(tmp_path):
            communicate(1000)
            if with_faulthandler:
                faulthandler.enable()
                time.sleep(1.5)
            os.truncate(next(tmp_path.iterdir()), 0)
            communicate(calls_after)

    assert in_forked_child(truncate_and_go_on) == 0
    (warning,) = capfd.readouterr().err.splitlines()
    assert "truncated" in warning and "the job goes on" in warning


def test_a_journal_that_is_cut_in_half_stops_the_tracing_with_one_warning(
    fake_world, tmp_path, capfd, mapped
):
    def cut_and_go_on():
        with commtrace.trace(tmp_path) as tracer:
            communicate(5000)
            tracer._recording.flush()
            (journal,) = tmp_path.iterdir()
            os.truncate(journal, journal.stat().st_size // 2)
            communicate(5000)

    assert in_forked_child(cut_and_go_on) == 0
    (warning,) = capfd.readouterr().err.splitlines()
    assert "truncated" in warning and "the job goes on" in warning


def test_an_overwritten_journal_stops_the_tracing_with_one_warning(fake_world, tmp_path, capfd, mapped):
    def overwrite_and_go_on():
        with commtrace.trace(tmp_path):
            communicate(1000)
            (journal,) = tmp_path.iterdir()
            journal.write_bytes(b"~" * journal.stat().st_size)
            communicate(5000)

    assert in_forked_child(overwrite_and_go_on) == 0
    (warning,) = capfd.readouterr().err.splitlines()
    assert "overwritten" in warning and "the job goes on" in warning


@pytest.mark.parametrize("handler", ["none", "before", "after", "removed"])
def test_the_jobs_own_bus_error_still_kills_it_and_reaches_its_handler(fake_world, tmp_path, capfd, handler):
    def fault():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable() if handler == "before" else faulthandler.disable()
        with commtrace.trace(tmp_path / "run"), open(tmp_path / "own", "w+b") as file:
            if handler in ("after", "removed"):
                faulthandler.enable()
                time.sleep(1.5)
            if handler == "removed":
                faulthandler.disable()
            file.truncate(4096)
            memory = mmap.mmap(file.fileno(), 4096)
            file.truncate(0)
            memory[0] = 1

    assert in_forked_child(fault) == -signal.SIGBUS
    assert ("Bus error" in capfd.readouterr().err) == (handler in ("before", "after"))


def test_an_unmapped_journal_costs_the_calling_thread_no_write(fake_world, monkeypatch):
    def writes():
        return re.search(r"syscw: (\d+)", Path("/proc/thread-self/io").read_text())[1]

    monkeypatch.setenv("COMMTRACE_MMAP", "0")
    with commtrace.trace() as tracer:
        before = writes()
        communicate(5000)
        assert writes() == before
        assert len(tracer.run.collectives) == 5000


def test_a_fault_in_the_tracer_does_not_reach_the_job(fake_world, monkeypatch, capfd):
    monkeypatch.setattr("commtrace.capture.describer.read_stack", lambda *_: 1 / 0)
    with commtrace.trace() as tracer:
        communicate(1)
        dist.barrier()
    assert rows(tracer, "status", "source", "cause") == [("done", None, "unknown")] * 2
    (warning,) = capfd.readouterr().err.splitlines()
    assert "ZeroDivisionError" in warning


def test_an_interrupt_inside_the_tracer_still_reaches_the_job(fake_world, monkeypatch):
    monkeypatch.setattr(describer, "read_stack", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with commtrace.trace():
        for action in (dist.barrier, lambda: torch.nn.Identity()(1)):
            with pytest.raises(KeyboardInterrupt):
                action()


def test_a_size_limit_drops_the_oldest_and_says_so(fake_world, tmp_path, mapped):
    with commtrace.trace(tmp_path, max_size="100KB") as tracer, commtrace.record_param_comms(name="long"):
        for _ in range(3000):
            line = next_line()
            dist.all_to_all_single(torch.ones(8), torch.ones(8))
    (journal,) = tmp_path.iterdir()
    assert journal.stat().st_size <= 100_000
    kept = rows(tracer)
    assert [row["seq"] for row in kept] == list(range(3000 - len(kept), 3000))
    assert len(kept) > 100 and kept[-1]["in_splits"] == [1] * 8
    assert {row["source"] for row in kept} == {line}
    assert any(f"{3001 - len(kept):,}" in note for note in tracer.run.notes)


def test_memory_is_flat_and_a_collective_takes_under_128_bytes(fake_world, tmp_path, mapped):
    calls = 100_000
    with commtrace.trace(tmp_path):
        communicate(1000)
        before = resident_bytes()
        communicate(calls)
        grown = resident_bytes() - before
    (journal,) = tmp_path.iterdir()
    assert journal.stat().st_size < 128 * calls
    assert grown < journal.stat().st_size / 10


def test_reusing_a_folder_keeps_each_run_whole_and_apart(fake_world, tmp_path):
    with commtrace.trace(tmp_path):
        communicate(3)
    (first,) = tmp_path.iterdir()
    content = first.read_bytes()
    with commtrace.trace(tmp_path):
        communicate(2)
    assert first.read_bytes() == content
    assert [commtrace.load(tmp_path, run=run).collectives.height for run in (None, 0)] == [2, 3]


def test_a_temporary_journal_goes_with_its_tracer(fake_world):
    with commtrace.trace() as tracer:
        communicate(1)
    folder = tracer._recording.path.parent
    run = tracer.run
    del tracer
    gc.collect()
    assert not folder.exists()
    assert run.collectives.height == 1


def test_the_jobs_exception_is_noted(fake_world):
    with pytest.raises(ValueError), commtrace.trace() as tracer:
        raise ValueError("planted é")
    assert tracer.run._tables.ranks.select("state", "message").rows() == [("raised", "ValueError: planted é")]


def test_stacks_are_saved_while_another_thread_holds_the_gil(fake_world):
    release = threading.Event()

    def hält_still():
        release.wait()

    def hold_the_gil():
        ctypes.PyDLL(None).usleep(1_500_000)

    thread = threading.Thread(target=hält_still)
    thread.start()
    with commtrace.trace(stall_after=0.3) as tracer:
        communicate(1)
        held_since = time.time_ns()
        hold_the_gil()
    release.set()
    thread.join()
    frames = tracer.run._tables.stall_frames.filter(is_user=True)
    found = set(frames.select("function", "source").rows())
    assert {
        ("hold_the_gil", line_with("usleep", hold_the_gil)),
        ("hält_still", line_with("wait", hält_still)),
    } <= found
    assert frames["time_ns"].min() > held_since


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"max_size": "lots"}, "'lots'"), ({"max_size": 10}, "smallest"), ({"stall_after": -1}, "seconds")],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(commtrace.CommtraceError, match=cause):
        commtrace.trace(**options)


def test_an_unwritable_folder_is_refused_and_nothing_stays_patched(tmp_path):
    (tmp_path / "file").touch()
    before = dict(vars(torch.optim.Optimizer))
    with pytest.raises(commtrace.CommtraceError, match=f"{tmp_path}/file: it is not a folder"):
        commtrace.trace(tmp_path / "file").__enter__()
    assert dict(vars(torch.optim.Optimizer)) == before


def test_a_removed_journal_is_not_lost_silently(fake_world, tmp_path, capfd):
    with commtrace.trace(tmp_path):
        next(tmp_path.iterdir()).unlink()
        communicate(1000)
    assert "was removed" in capfd.readouterr().err
