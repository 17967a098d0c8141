"""Says why a run has no calls or lacks ranks, and what to do. Its journals' headers are enough for that."""

from collections.abc import Iterator

from commtrace.tables.journal.header import Header
from commtrace.tables.text import name_absent_ranks

HOW_TO_FOLLOW = (
    "A process is followed only if it inherits PYTHONPATH and PYTHON_COMMTRACE, and its Python is 3.10 or "
    "newer and runs without -E, -I or -S. Where a shell script, a container or ssh resets them, put "
    "`commtrace exec` after that point."
)


def about_no_calls(run: list[Header]) -> Iterator[str]:
    if any(header.calls for header in run):
        return
    is_command = any(header.command for header in run)
    if all(header.rank < 0 for header in run):
        yield "No calls were recorded, because no traced process joined a process group."
        yield (
            HOW_TO_FOLLOW if is_command else "To trace the processes that a job starts, use `commtrace run`."
        )
    elif is_command:
        yield (
            "No calls were recorded: the job made no collective through torch.distributed. Check that it got "
            "past its set-up, and that it was started with more than one rank."
        )


def about_absent_ranks(run: list[Header]) -> Iterator[str]:
    world_size = run[0].world_size
    absent = name_absent_ranks((header.rank for header in run), world_size)
    if absent is None:
        return
    yield f"The run had {world_size:,} ranks, but there is no journal of {absent}."
    elsewhere = "Journals on other hosts' disks must be copied into this folder."
    if any(header.command for header in run):
        yield f"A rank that never reached init_process_group may leave none. {elsewhere} {HOW_TO_FOLLOW}"
    else:
        yield f"`trace()` records only its own process, and `commtrace exec` every rank. {elsewhere}"
