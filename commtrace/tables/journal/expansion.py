"""Makes the rows of replayed calls and redistributions, for all replays of a graph at once."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from commtrace.tables.journal import layout
from commtrace.tables.journal.chunks import Records
from commtrace.tables.journal.fragments import Values
from commtrace.tables.journal.graphs import Graph, Template
from commtrace.tables.journal.layout import Attachment, Stream
from commtrace.tables.journal.replays import Replays

Fields = dict[str, np.ndarray | int]


@dataclass(frozen=True)
class Block:
    """Rows in the shape of `ids`: a line for each replay, and a column for each row of their graph."""

    ids: np.ndarray
    replay_ids: np.ndarray  # one column
    template: Template
    fields: Fields  # as in a record, and each broadcasts to that shape


def replayed_calls(replays: Replays, attachments: Values) -> Iterator[Block]:
    if not replays.kept.any():
        return
    seqs, times = (
        attachments.latest(kind, replays.records.ids)
        for kind in (Attachment.REPLAY_SEQS, Attachment.REPLAY_TIMES)
    )
    first_causes = replays.numberings[Stream.REDISTRIBUTIONS].first_ids
    for graph, chosen, ids, (replay_ids, rows) in _by_graph(replays, Stream.COLLECTIVES):
        template = graph.templates[Stream.COLLECTIVES]
        call = template.fields
        # The extra column is for channel -1.
        firsts = np.full((len(chosen), graph.channels + 1), -1)
        firsts[:, :-1] = attachments.matrix(seqs[chosen], graph.channels, missing=-1)
        own_times = attachments.matrix(times[chosen], 2 * template.count, missing=0)
        fields: Fields = {
            **{name: call[name] for name in ("site", "context", "in_numel", "out_numel", "peer", "tag")},
            **{name: rows[name] for name in ("issue_ns", "step", "thread")},
            **_outcome(rows, own_times[:, 0::2], own_times[:, 1::2]),
            **dict.fromkeys(("wait_ns", "blocked_ns", "stream"), 0),
            "seq": _offset(firsts[:, call["channel"].clip(min=-1)], call["position"]),
            "redistribution_id": _offset(first_causes[chosen, None], call["redistribution"]),
        }
        yield Block(ids, replay_ids, template, fields)


def replayed_redistributions(replays: Replays) -> Iterator[Block]:
    """They take no time on the host, and are over there once the replay is launched."""
    for graph, _, ids, (replay_ids, rows) in _by_graph(replays, Stream.REDISTRIBUTIONS):
        template = graph.templates[Stream.REDISTRIBUTIONS]
        fields: Fields = {
            **{name: template.fields[name] for name in ("layout", "context", "input_version")},
            **{name: rows[name] for name in ("step", "thread", "flags")},
            **dict.fromkeys(("start_ns", "end_ns"), rows["issue_ns"]),
            "input_id": _offset(rows["first_tensor"], template.fields["input"]),
            "output_id": _offset(rows["first_tensor"], template.fields["output"]),
            "status": layout.DONE,
            "digest": 0,
        }
        yield Block(ids, replay_ids, template, fields)


def _by_graph(replays: Replays, stream: Stream) -> Iterator[tuple[Graph, np.ndarray, np.ndarray, Records]]:
    """Each graph, the positions of its kept replays, their rows' ids, and their records as one column."""
    numbering, records = replays.numberings[stream], replays.records
    first_ids = numbering.first_ids
    kept = np.flatnonzero(replays.kept & (first_ids >= replays.first_kept[stream]) & (numbering.counts > 0))
    kept = kept[np.argsort(records.rows["graph"][kept], kind="stable")]
    keys, starts = np.unique(records.rows["graph"][kept], return_index=True)
    for key, chosen in zip(keys.tolist(), np.split(kept, starts[1:]), strict=False):
        graph = replays.graphs[key]
        ids = first_ids[chosen, None] + np.arange(graph.templates[stream].count)
        yield graph, chosen, ids, Records(records.ids[chosen, None], records.rows[chosen, None])


def _outcome(replays: np.ndarray, start: np.ndarray, end: np.ndarray) -> Fields:
    """Each call's status, times and flags, from its replay and from its own `start` and `end`, if any."""
    ended = (end > 0) & (end < layout.MAX_MONOTONIC_NS)
    timed = ended & (start > 0) & (start <= end)
    # A replay that is not done has no end that would bound a call which is.
    has_own_end = timed | ended & (replays["status"] != layout.DONE)
    flags = np.where(timed, np.uint8(layout.EXACT_END | layout.DEVICE_TIMES), np.uint8(layout.BOUNDED))
    return {
        "status": np.where(ended, np.uint8(layout.DONE), replays["status"]),
        "start_ns": np.where(timed, start, replays["start_ns"]),
        "done_ns": np.where(has_own_end, end, replays["done_ns"]),
        "flags": flags | (replays["flags"] & layout.EXPLICIT_STEP).astype(np.uint8),
    }


def _offset(base: np.ndarray, position: np.ndarray) -> np.ndarray:
    return np.where((base >= 0) & (position >= 0), base + position, -1)
