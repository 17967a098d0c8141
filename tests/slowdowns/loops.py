"""Plain loops of blocking all-reduces, written as journals. They share no code with the simulated jobs."""

import numpy as np

from tests.support.journal_writer import T0, JournalWriter

MS = 10**6


def write_loop(folder, work, tensor=1, layers=1, transfer=2 * MS, counts_steps=True):
    """`work` is each rank's time in each step. Returns when each step ended.

    With `tensor`, that many neighbours meet after each of `layers`. All ranks meet at the end of a step.
    """
    size, steps = work.shape
    pieces = layers if tensor > 1 else 1
    issue, done = np.zeros((2, size, steps, pieces + (tensor > 1)), np.int64)
    now = np.full(size, T0)
    for step, call in np.ndindex(issue.shape[1:]):
        issue[:, step, call] = now + work[:, step] // pieces * (call < pieces)
        width = size if call == issue.shape[2] - 1 else tensor
        now = done[:, step, call] = issue[:, step, call].reshape(-1, width).max(1).repeat(width) + transfer
    ends = done[0, :, -1]
    for rank in range(size):
        with JournalWriter(folder, rank, size, explicit_steps=counts_steps, chunk_size=4096) as journal:
            first = rank - rank % tensor
            world = journal.group("0", list(range(size)))
            near = tensor > 1 and journal.group(f"tp{first}", list(range(first, first + tensor)))
            for step, call in np.ndindex(issue.shape[1:]):
                is_last = call == issue.shape[2] - 1
                began, ended = issue[rank, step, call], done[rank, step, call]
                journal.collective(
                    site=journal.site("all_reduce", group=world if is_last else near),
                    context=journal.context(stack=["train.py:9" if is_last else "layer.py:3"]),
                    issue_ns=began,
                    wait_ns=began,
                    done_ns=ended,
                    blocked_ns=ended - began,
                    in_numel=1 << 16,
                    seq=step if is_last else step * pieces + call,
                    step=step * counts_steps,
                )
                if is_last and counts_steps:
                    journal.step(step, ends[step - 1] if step else T0, ended)
    return ends
