"""Runs a command as a child, and stands in for it: it gets our signals, and we end as it did."""

import ctypes
import os
import resource
import signal
import subprocess
from collections.abc import Iterable, Sequence

from commtrace.errors import CommtraceError

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
}
_PR_SET_PDEATHSIG = 1
_BYSTANDER_PATIENCE = 0.1


def run_to_its_end(words: Sequence[str]) -> int:
    """The command's status, which is negative for a signal."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    # If we inherited it as ignored, the kernel would throw the command's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    bystander = _Bystander(mask)
    try:
        job = _start(words, mask)
        while job.poll() is None:
            received = signal.sigtimedwait(awaited, 1)
            if received is None or received.si_signo == signal.SIGCHLD:
                continue
            if not bystander.was_hit(received.si_signo) or os.getpgid(job.pid) != os.getpgrp():
                job.send_signal(received.si_signo)
        return job.returncode
    finally:
        bystander.dismiss()
        # One that ended the job may be waiting for us too.
        while signal.sigtimedwait(_PASSED_ON, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def end_like(status: int) -> int:
    """Dies of the same signal, or else gives the status to exit with."""
    if status >= 0:
        return status
    # A core of ours would overwrite the job's.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
    return 128 - status


def _start(words: Sequence[str], mask: Iterable[int]) -> "subprocess.Popen[bytes]":
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        # The one signal that cannot be passed on.
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        # MPI's launchers talk to a task through a descriptor that it inherits.
        return subprocess.Popen(words, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        raise CommtraceError(f"cannot run {words[0]}: {error.strerror}") from None


class _Bystander:
    """An idle process beside the job, which only a signal for all of our processes reaches.

    Terminals and schedulers send those. The job has then got its own, and a second would cut its cleanup
    short or make it save a checkpoint twice.
    """

    def __init__(self, mask: Iterable[int]) -> None:
        self._mask = mask
        self._process = self._start()

    def was_hit(self, number: int) -> bool:
        if self._process is None:
            return False
        try:
            status = self._process.wait(_BYSTANDER_PATIENCE)
        except subprocess.TimeoutExpired:
            return False
        self.dismiss()
        self._process = self._start()
        return status == -number

    def dismiss(self) -> None:
        if self._process is not None:
            self._process.communicate()

    def _start(self) -> "subprocess.Popen[bytes] | None":
        def prepare() -> None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for number in _PASSED_ON:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        try:
            quiet = subprocess.DEVNULL
            return subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=quiet, preexec_fn=prepare)
        except OSError:
            return None
