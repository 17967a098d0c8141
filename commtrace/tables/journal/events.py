"""Turns the journals' events into the tables of group creations and of missing gradients."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from commtrace.tables import schema
from commtrace.tables.journal import layout
from commtrace.tables.journal.layout import Attachment
from commtrace.tables.journal.table import RankJournal
from commtrace.tables.text import clean


class Events:
    """A field of the wrong type can only be damage, and is null."""

    def __init__(self) -> None:
        self._creations: list[dict[str, Any]] = []
        self._gradients: list[dict[str, Any]] = []

    def add(self, source: RankJournal) -> None:
        begun: dict[int | None, dict[str, Any]] = {}
        for time, where, fields in _events(source):
            kind, number = fields.get("kind"), _number(fields.get("id"))
            if kind == "group_creation" and number is not None:
                begun[number] = {**where, "id": number, "start_ns": time, **_request(fields)}
            elif kind == "group_created" and number in begun:
                error = _text(fields.get("error"))
                outcome = {"status": "done" if error is None else "failed", "error": error}
                begun[number] |= {"end_ns": time, "name": _text(fields.get("name")), **outcome}
            elif kind == "missing_gradients":
                what = {"module": _text(fields.get("module")), "parameters": _texts(fields.get("parameters"))}
                self._gradients.append({**where, "time_ns": time, **what})
        self._creations += begun.values()

    def group_creations(self) -> pl.DataFrame:
        return schema.from_rows(schema.GROUP_CREATIONS, self._creations)

    def missing_gradients(self) -> pl.DataFrame:
        return schema.from_rows(schema.MISSING_GRADIENTS, self._gradients)


def _events(source: RankJournal) -> Iterator[tuple[int, dict[str, int], dict[str, Any]]]:
    """Each one's time; its rank, step and thread; and its own fields."""
    # One that outlasts the size limit is written again, under its first time.
    events = dict.fromkeys(source.contents.attachments.items(Attachment.EVENT))
    for time, value in sorted(events, key=lambda event: event[0]):
        try:
            fields = json.loads(value[layout.EVENT_HEAD.size :])
        except (ValueError, RecursionError):
            continue
        step, thread, flags = layout.EVENT_HEAD.unpack_from(value)
        if isinstance(fields, dict) and 0 < time < layout.MAX_MONOTONIC_NS and step < 1 << 31:
            steps = np.array([step])
            source.steps.correct(steps, np.array([time]), np.array([flags]))
            where = {"rank": source.rank, "step": int(steps[0]), "thread": thread}
            yield time + source.to_unix_ns, where, fields


def _request(fields: dict[str, Any]) -> dict[str, Any]:
    stack, ranks = _texts(fields.get("stack")), fields.get("ranks")
    is_readable = isinstance(ranks, list) and None not in map(_number, ranks)
    return {
        "function": _text(fields.get("function")),
        "status": "pending",
        "world_size": _number(fields.get("world_size")),
        "launched_size": _number(fields.get("launched_size")),
        "ranks": ranks if is_readable or ranks is None else [],
        "members_only": fields.get("members_only") is True,
        "source": next(iter(stack), None),
        "stack": schema.FRAME_SEPARATOR.join(stack) or None,
    }


def _number(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 31 else None


def _text(value: Any) -> str | None:
    return clean(value) if isinstance(value, str) else None


def _texts(value: Any) -> list[str]:
    return [clean(item) for item in value if isinstance(item, str)] if isinstance(value, list) else []
