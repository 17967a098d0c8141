"""Opens the chosen run among some journals, reads any part of it, and says what else is there."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import polars as pl

from commtrace.errors import CommtraceError
from commtrace.tables import schema
from commtrace.tables.journal import extents, layout
from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.decode import Clocks, Decoder
from commtrace.tables.journal.definitions import Definitions
from commtrace.tables.journal.gaps import about_absent_ranks, about_no_calls
from commtrace.tables.journal.header import Header, NewerFormatError, read_header
from commtrace.tables.journal.index import Journal
from commtrace.tables.journal.notes import MOST_FILES_NAMED
from commtrace.tables.journal.parts import PartCopier
from commtrace.tables.journal.pieces import outline_of
from commtrace.tables.journal.runs import could_be_confused, is_idle, main_run, split_runs
from commtrace.tables.part import Part, Ranges
from commtrace.tables.schema import Tables
from commtrace.tables.stored import EXTENTS, WHOLE, Progress, StoredRun, column_names
from commtrace.tables.text import clean, counted, name_ranks

# About what a call takes while it is decoded and joined.
_ROW_BYTES = 500


class JournalRun(StoredRun):
    """It stays as it was when it was opened, but that a live job's calls end and its oldest are dropped."""

    reads_parts = True

    def __init__(
        self, path: Path, files: list[Path], run: int | None, progress: Progress, steps: Ranges | None = None
    ) -> None:
        """`files` are the journals in the folder `path`, or `path` alone. The rest is as in `open_run`."""
        self._steps = steps
        headers, self._errors = read_headers(files)
        if not headers:
            raise self._errors[0]
        runs = split_runs(headers)
        if run is not None and not -len(runs) <= run < len(runs):
            choices = "0" if len(runs) == 1 else f"0 to {len(runs) - 1}"
            raise CommtraceError(
                f"{path} holds {counted(len(runs), 'run')}, so --run must be {choices}, not {run}"
            )
        index = main_run(runs) if run is None else run % len(runs)
        self._headers, self._is_folder = runs[index], files != [path]
        self._notes = list(_about_other_runs(path, runs, index))
        if run is None and _began_later(filter(is_idle, headers), runs[-1]):
            self._notes.append(
                "A later process was traced too, but it joined no process group and recorded nothing."
            )

        self._definitions, self._clocks = Definitions(), Clocks()
        self._journals: list[Journal] = []
        for done, header in enumerate(self._headers):
            progress(done, len(self._headers))
            self._clocks.add(header)
            try:
                self._journals.append(Journal(header, self._definitions))
            except CommtraceError as error:
                self._errors.append(error)
        if not self._journals:
            raise self._errors[-len(self._headers)]
        self._to_unix_ns = {journal: self._clocks.to_unix_ns[journal.rank] for journal in self._journals}
        self._copier = PartCopier(self._definitions, self._to_unix_ns)

    @cached_property
    def outline(self) -> Tables:
        capacity = dict.fromkeys(layout.RECORDS, 0)
        # Steps that have lost calls are judged by the summaries of the whole run. The others need none.
        steps = self._steps if self._steps and self._has_every_call_from(self._steps[0][0]) else None
        names = schema.COLLECTIVES.names()
        decoder = Decoder(self._definitions, self._clocks, capacity, names, summarised=steps)
        return self._decoded(decoder, (partial(outline_of, journal) for journal in self._journals))

    def _has_every_call_from(self, step: int) -> bool:
        firsts = self.extents.select(pl.max_horizontal("first_step", "first_recorded_step") < step)
        return not self.extents["first_step"].has_nulls() and firsts.to_series().all()

    @cached_property
    def _extents(self) -> list[extents.Extent]:
        return [extents.Extent(journal, to_unix) for journal, to_unix in self._to_unix_ns.items()]

    @cached_property
    def extents(self) -> pl.DataFrame:
        return schema.from_rows(EXTENTS, (extent.row() for extent in self._extents))

    def calls_in(self, part: Part) -> int:
        return extents.calls_in(self._extents, part)

    def parts(self, calls: int, within: Part = WHOLE) -> list[Part]:
        return extents.cut(self._extents, self._fitting(calls), within)

    def ending(self, calls: int) -> Part:
        return extents.ending(self._extents, self._fitting(calls))

    def _fitting(self, calls: int) -> int:
        """How many of this run's calls take the room of so many plain ones."""
        splits = sum(journal.attachments.splits for journal in self._journals)
        split_bytes = (
            2 * 8 * max(self._headers[0].world_size, 1) * splits / max(self.calls_in(WHOLE), splits, 1)
        )
        return max(round(calls / (1 + split_bytes / _ROW_BYTES)), 1)

    def read(
        self, part: Part = WHOLE, *, columns: Collection[str] | None = None, progress: Progress | None = None
    ) -> Tables:
        capacity = {
            stream: sum(journal.streams[stream].held for journal in self._journals)
            for stream in layout.RECORDS
        }
        names = column_names(columns)
        if part.is_whole:
            decoder = Decoder(self._definitions, self._clocks, capacity, names)
            return self._decoded(decoder, (journal.whole for journal in self._journals), progress)
        most = 2 * self.calls_in(replace(part, ranks=None))
        capacity = {stream: min(held, most) for stream, held in capacity.items()}
        decoder = Decoder(self._definitions, self._clocks, capacity, names, part, self.outline)
        return self._decoded(decoder, self._copier.copies(part), progress)

    def _decoded(
        self, decoder: Decoder, copies: Iterable[Callable[[], Contents]], progress: Progress | None = None
    ) -> Tables:
        errors = []
        for done, copy in enumerate(copies, 1):
            try:
                decoder.add(copy())
            except CommtraceError as error:
                errors.append(error)
            if progress:
                progress(done, len(self._journals))
        if len(errors) == len(self._journals):
            raise errors[0]
        tables, errors = decoder.tables(self._headers[0].world_size), [*self._errors, *errors]
        gaps = _about_gaps(self._headers, tables, has_skipped=bool(errors)) if self._is_folder else []
        notes = [*self._notes, *gaps, *about_skipped_files(errors)]
        return replace(tables, notes=(*map(clean, notes), *tables.notes), skipped_journals=len(errors))


def read_headers(files: Iterable[Path]) -> tuple[list[Header], list[CommtraceError]]:
    """Those that can be read, and why the others cannot."""
    headers, errors = [], []
    for file in files:
        try:
            headers.append(read_header(file))
        except NewerFormatError:
            raise
        except CommtraceError as error:
            errors.append(error)
    return headers, errors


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


def about_skipped_files(errors: list[CommtraceError]) -> Iterator[str]:
    for error in errors[:MOST_FILES_NAMED]:
        yield f"A file was skipped: {error}."
    if len(errors) > MOST_FILES_NAMED:
        yield f"{counted(len(errors) - MOST_FILES_NAMED, 'more file')} could not be read either."
