"""Reads the chosen run among some journals, and says what else is there."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from commtrace.errors import CommtraceError
from commtrace.tables.journal.decode import decode
from commtrace.tables.journal.gaps import about_absent_ranks, about_no_calls
from commtrace.tables.journal.header import Header, NewerFormatError, read_header
from commtrace.tables.journal.notes import MOST_FILES_NAMED
from commtrace.tables.journal.runs import could_be_confused, is_idle, main_run, split_runs
from commtrace.tables.schema import Tables
from commtrace.tables.text import clean, counted, name_ranks


def read_journals(
    path: Path,
    files: list[Path],
    run: int | None,
    columns: Collection[str],
    progress: Callable[[int, int], None],
) -> Tables:
    """`files` are the journals in the folder `path`, or `path` alone."""
    headers, errors = [], []
    for file in files:
        try:
            headers.append(read_header(file))
        except NewerFormatError:
            raise
        except CommtraceError as error:
            errors.append(error)
    if not headers:
        raise errors[0]

    runs = split_runs(headers)
    if run is not None and not -len(runs) <= run < len(runs):
        choices = "0" if len(runs) == 1 else f"0 to {len(runs) - 1}"
        raise CommtraceError(
            f"{path} holds {counted(len(runs), 'run')}, so --run must be {choices}, not {run}"
        )
    index = main_run(runs) if run is None else run % len(runs)
    tables, more_errors = decode(runs[index], columns, progress)

    notes = list(_about_other_runs(path, runs, index))
    if run is None and _began_later(filter(is_idle, headers), runs[-1]):
        notes.append("A later process was traced too, but it joined no process group and recorded nothing.")
    if files != [path]:
        notes += _about_gaps(runs[index], tables, has_skipped=bool(errors or more_errors))
    errors += more_errors
    notes += _about_skipped_files(errors)
    return replace(tables, notes=(*map(clean, notes), *tables.notes), skipped_journals=len(errors))


def _about_gaps(run: list[Header], tables: Tables, *, has_skipped: bool) -> list[str]:
    ranks = set(tables.ranks["rank"])
    if _is_simulated(run, tables):
        is_whole = len(ranks) == tables.world_size
        return [] if is_whole else [f"This is {name_ranks(ranks)} of a fake world of {tables.world_size:,}."]
    absent = list(about_absent_ranks([header for header in run if max(header.rank, 0) in ranks]))
    # A file that was skipped is the likelier reason, and has a note of its own.
    return [*absent[: 1 if has_skipped else None], *about_no_calls(run)]


def _is_simulated(run: list[Header], tables: Tables) -> bool:
    """A job that never communicated has no groups, but `run --fake-world-size` gives it this name."""
    return set(tables.groups["backend"]) == {"fake"} or run[0].job.endswith(":fake-world")


def _about_other_runs(path: Path, runs: list[list[Header]], index: int) -> Iterator[str]:
    if len(runs) > 1:
        which = f"run {index}" + (", the latest" if index == len(runs) - 1 else "")
        yield (
            f"This is {which}; {path} holds {counted(len(runs) - 1, 'other run')}. "
            f"--run N picks one, from 0 (the oldest) to {len(runs) - 1}."
        )
    if any(could_be_confused(runs[index], run) for run in runs if run is not runs[index]):
        yield (
            "Another job wrote here at the same time, and only their start and end times tell the two "
            "apart; give each job its own folder."
        )
    if attempt := max(header.attempt for header in runs[index]):
        yield f"This run is an elastic restart: {counted(attempt, 'attempt')} came before it."


def _began_later(headers: Iterable[Header], run: list[Header]) -> bool:
    ends = {header.clock: header.end_ns for header in sorted(run, key=lambda header: header.end_ns)}
    return any(
        header.process_start_ns > ends.get(header.clock, header.process_start_ns) for header in headers
    )


def _about_skipped_files(errors: list[CommtraceError]) -> Iterator[str]:
    for error in errors[:MOST_FILES_NAMED]:
        yield f"A file was skipped: {error}."
    if len(errors) > MOST_FILES_NAMED:
        yield f"{counted(len(errors) - MOST_FILES_NAMED, 'more file')} could not be read either."
