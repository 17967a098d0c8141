"""Says what a run's journals lack. Ranks with the same trouble share a sentence."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from commtrace.tables.journal.contents import Contents
from commtrace.tables.journal.header import Header
from commtrace.tables.journal.layout import Stream
from commtrace.tables.journal.replays import Replays
from commtrace.tables.text import clean, counted, name_ranks

_NOUNS = {
    Stream.COLLECTIVES: "collective",
    Stream.REDISTRIBUTIONS: "redistribution",
    Stream.STEPS: "step",
    Stream.REPLAYS: "replay",
    Stream.STREAM_WAITS: "stream wait",
}
MOST_FILES_NAMED = 4


@dataclass(frozen=True)
class Losses:
    rank: int
    header: Header
    # Both count rows of the tables, so they include those of replays.
    dropped: dict[Stream, int]
    lost: dict[Stream, int]
    fault: str | None  # truncated or damaged
    untraced: list[str]  # the writer's own notes

    @classmethod
    def of(cls, rank: int, contents: Contents, replays: Replays, kept: dict[Stream, int]) -> "Losses":
        """`kept` counts the sound records."""
        dropped = {
            stream: max(count, replays.first_kept.get(stream, 0))
            for stream, count in contents.header.dropped.items()
        }
        lost = {
            stream: contents.missing[stream] + len(contents.records[stream].ids) - count
            for stream, count in kept.items()
        }
        if lost[Stream.REPLAYS]:
            # No later replay counts the calls of the last ones, but each had at least one.
            is_whole = contents.replays is None
            lost[Stream.COLLECTIVES] += max(
                is_whole * replays.lost_rows(Stream.COLLECTIVES), lost[Stream.REPLAYS]
            )
            lost[Stream.REDISTRIBUTIONS] += is_whole * replays.lost_rows(Stream.REDISTRIBUTIONS)
        damaged = contents.damaged or any(lost.values())
        fault = "truncated" if contents.truncated else "damaged" if damaged else None
        untraced = [" ".join(note.split()) for note in contents.ids.notes]
        return cls(rank, contents.header, dropped, lost, fault, untraced)


def describe(journals: list[Losses]) -> Iterator[str]:
    for fault in ("truncated", "damaged"):
        faulty = [journal for journal in journals if journal.fault == fault]
        if len(faulty) > MOST_FILES_NAMED:
            yield f"The journals of {_ranks(faulty)} are {fault}: {_loss(faulty)}."
        else:
            for journal in faulty:
                path = clean(str(journal.header.path))
                yield f"{path} (rank {journal.rank}) is {fault}: {_loss([journal])}."

    if limited := [journal for journal in journals if any(journal.dropped.values())]:
        yield (
            f"To stay within the size limit, {_ranks(limited)} dropped the oldest "
            f"{_total(journal.dropped for journal in limited)}; --max-size keeps more."
        )

    stopped = defaultdict(list)
    for journal in journals:
        if journal.header.state == "stopped":
            stopped[" ".join((journal.header.message or "no reason was recorded").split())].append(journal)
    for message, alike in stopped.items():
        yield f"Tracing stopped early on {_ranks(alike)}, so later calls are missing: {message.rstrip('.')}."

    untraced = defaultdict(list)
    for journal in journals:
        for note in dict.fromkeys(filter(None, journal.untraced)):
            untraced[note].append(journal)
    for note, alike in untraced.items():
        yield note if len(alike) == len(journals) else f"{note.rstrip('.')} ({_ranks(alike)})."

    if unclosed := [journal for journal in journals if journal.header.state == "open"]:
        yield f"Tracing never closed on {_ranks(unclosed)}: the job is still running, or was killed."


def _ranks(journals: list[Losses]) -> str:
    return name_ranks(journal.rank for journal in journals)


def _loss(journals: list[Losses]) -> str:
    details = "some splits, errors or causes"
    if total := _total(journal.lost for journal in journals):
        return f"{'it' if len(journals) == 1 else 'they'} lost {total}, and perhaps {details}"
    return f"every record was read, but {details} may be lost"


def _total(counts: Iterable[dict[Stream, int]]) -> str:
    counts = list(counts)
    totals = {noun: sum(count[stream] for count in counts) for stream, noun in _NOUNS.items()}
    parts = [counted(total, noun) for noun, total in totals.items() if total]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
