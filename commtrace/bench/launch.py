"""Starts a benchmark's ranks on this host."""

import logging

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from commtrace.errors import CommtraceError


def count_ranks(nproc_per_node: str) -> int:
    try:
        return torchrun.determine_local_world_size(nproc_per_node)
    except ValueError as error:
        raise CommtraceError(f"--nproc-per-node {nproc_per_node}: {error}") from None


def run_here(command: list[str]) -> int:
    """Runs a torchrun command in this process. On its own it turns every status into 1 and a traceback."""
    logging.disable(logging.ERROR)
    try:
        torchrun.main(command[command.index(torchrun.__name__) + 1 :])
    except SignalException as error:
        return 128 + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise CommtraceError(f"rank {rank} was ended by {failure.signal_name()}") from None
        return failure.exitcode
    finally:
        logging.disable(logging.NOTSET)
    return 0
