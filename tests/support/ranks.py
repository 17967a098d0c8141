"""Real processes over loopback: pools that tests share, and whole jobs of their own."""

import multiprocessing.connection
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 300
LOOPBACK = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def environment(**extra):
    """For a child process that imports this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **LOOPBACK, "PYTHONPATH": path, **extra}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*words, cwd=None, **env):
    """Run `python WORDS` to its end."""
    words = [sys.executable, *map(str, words)]
    return subprocess.run(
        words, env=environment(**env), cwd=cwd, capture_output=True, text=True, timeout=TIMEOUT
    )


@contextmanager
def started(world_size, *words, prefix=lambda rank: (), **env):
    """Start `python WORDS` once a rank, with torchrun's variables, and kill what is left afterwards."""
    shared = {"WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    processes = [
        subprocess.Popen(
            [*prefix(rank), sys.executable, *map(str, words)],
            env=environment(RANK=str(rank), LOCAL_RANK=str(rank), **shared, **env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        for rank in range(world_size)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.stdout.close()
            process.wait()


def launch(world_size, *words, **options):
    """Run a job that must succeed, and return each rank's output."""
    with started(world_size, *words, **options) as processes:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * world_size, "\n".join(outputs)
    return outputs


def _serve(rank, world_size, backend, store, connection):
    os.environ.update(LOOPBACK)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if backend:
        dist.init_process_group(
            backend,
            init_method=f"file://{store}",
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=120),
        )
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((True, function(*arguments)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class Pool:
    """Ranks that keep their default group from one test to the next, and start afresh after a failure.

    Without a `backend` they have no group. Each starts with the variables that `settings(rank)` gives.
    """

    def __init__(self, world_size, backend="gloo", settings=lambda rank: {}):
        self.world_size = world_size
        self._backend = backend
        self._settings = settings
        self._workers = []

    def run(self, function, *arguments):
        """Call a module-level function on every rank, and return the results in rank order."""
        if not self._workers:
            self._start()
        results = {}
        try:
            waiting = {connection: rank for rank, (_, connection) in enumerate(self._workers)}
            for connection in waiting:
                connection.send((function, arguments))
            while waiting:
                ready = multiprocessing.connection.wait(list(waiting), TIMEOUT)
                assert ready, f"ranks {sorted(waiting.values())} did not answer"
                for connection in ready:
                    rank = waiting.pop(connection)
                    succeeded, results[rank] = connection.recv()
                    assert succeeded, f"rank {rank} raised:\n{results[rank]}"
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.world_size)]

    def close(self):
        for process, connection in self._workers:
            process.kill()
            process.join()
            connection.close()
        self._workers = []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            store = f"{self._folder.name}/store"
            process = context.Process(
                target=_serve, args=(rank, self.world_size, self._backend, store, theirs)
            )
            with mock.patch.dict(os.environ, self._settings(rank)):
                process.start()
            theirs.close()
            self._workers.append((process, ours))
