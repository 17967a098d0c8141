"""Compares two runs a step at a time, by cause and call site."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import polars as pl

from commtrace.analysis.calls import CALL_START, IS_BOUNDED, batches, on_backend
from commtrace.analysis.select import Numbers
from commtrace.analysis.totals.sums import CALL_BYTES
from commtrace.errors import CommtraceError
from commtrace.tables.schema import Tables
from commtrace.tables.text import name_ranks

_WHAT = ("op", "mesh_dim", "cause", "cause_detail", "phase")
_WHERE = ("source", "_function", "_code")
# All that `compare` reads of `collectives`.
COLUMNS = (
    *_WHAT,
    *_WHERE,
    "step",
    "group",
    "device",
    "peer",
    "in_bytes",
    "out_bytes",
    "issue_ns",
    "start_ns",
    "done_ns",
    "replay_id",
    "_bounded",
)

Figures = dict[str, Fraction | None]  # for one rank and one step; null where unknown
_MEASURES = ("calls", "bytes", "time_ns", "transfer_ns")
_NOTHING: Figures = dict.fromkeys(_MEASURES, Fraction(0))


@dataclass(frozen=True)
class ComparedRun:
    """A run, and the part of it that is compared. Without `steps`, that is all of it, as one."""

    path: str
    tables: Tables
    ranks: Sequence[int] = ()
    steps: Sequence[int] | None = None
    predicted_ns: pl.Series | None = None  # by call: its time on the network that the runs are compared on


@dataclass(frozen=True)
class _Site:
    description: dict[str, Any]
    figures: Figures = field(default_factory=_NOTHING.copy)

    def identity_if_moved(self) -> tuple:
        return *(self.description[name] for name in _WHAT), self.figures["calls"], self.figures["bytes"]


def compare(
    a: ComparedRun, b: ComparedRun, tolerance: Fraction, with_time: bool, network: str | None = None
) -> dict[str, Any]:
    """What `diff --json` prints. `regressions` names the measures in which B exceeds A past the tolerance."""
    notes = [f"{name}: {note}" for name, side in (("A", a), ("B", b)) for note in _troubles(side.tables)]
    a, b = _with_steps(*_with_ranks(a, b, notes), notes)
    sites = _sites(a), _sites(b)
    totals = [_total([site.figures for site in side.values()]) for side in sites]
    measures = ["calls", "bytes", *["time_ns"] * with_time, *["transfer_ns"] * (network is not None)]
    for side, total in zip((a, b), totals, strict=True):
        if with_time and total["time_ns"] is None:
            raise CommtraceError(f"{side.path} has no times, as on the fake backend; leave out --time")
        if total["bytes"] is None:
            notes.append(f"Bytes are not compared, since {side.path} does not record them.")
    before, after = totals
    regressions = [name for name in measures if _grew(before[name], after[name], tolerance)]
    changes = list(_changes(*sites, measures, tolerance))
    order = "bytes" if network is None else "transfer_ns", *measures
    changes.sort(key=lambda row: [-abs(row["difference"][name] or 0) for name in order])
    return {
        "regressions": regressions,
        "tolerance": float(tolerance),
        "a": _describe(a, before, measures),
        "b": _describe(b, after, measures),
        "difference": _numbers(_difference(before, after), measures),
        "changes": changes,
        "notes": notes,
        **({} if network is None else {"network": network}),
    }


def _troubles(tables: Tables) -> Iterator[str]:
    yield from tables.notes
    if (raised := tables.ranks.filter(state="raised")).height:
        yield f"The job raised on {name_ranks(raised['rank'])}."


def _with_ranks(a: ComparedRun, b: ComparedRun, notes: list[str]) -> tuple[ComparedRun, ComparedRun]:
    """Where one run lacks some of the other's ranks, as a fake world does, those that both have."""
    ranks = [{*side.tables.ranks["rank"], *side.tables.collectives["rank"].unique()} for side in (a, b)]
    sizes = a.tables.world_size, b.tables.world_size
    if None not in sizes and sizes[0] != sizes[1]:
        notes.append(f"The world sizes differ: {sizes[0]:,} in A, and {sizes[1]:,} in B.")
    elif ranks[0] != ranks[1] and (shared := ranks[0] & ranks[1]):
        notes.append(f"The comparison covers {name_ranks(shared)}, which both runs have.")
        ranks = [shared, shared]
    return replace(a, ranks=sorted(ranks[0])), replace(b, ranks=sorted(ranks[1]))


def _with_steps(a: ComparedRun, b: ComparedRun, notes: list[str]) -> tuple[ComparedRun, ComparedRun]:
    """As many steps of each, so that whatever happens only in some steps happens in both or in neither."""
    ended = _ended_steps(a), _ended_steps(b)
    if not any(ended):
        if any(side.tables.steps["complete"].any() and _has_dropped(side) for side in (a, b)):
            raise CommtraceError("no step has all its calls left to compare; a larger --max-size keeps more")
        notes.append("Neither run has steps, so they are compared whole.")
        if any(side.predicted_ns is not None and _has_dropped(side) for side in (a, b)):
            notes.append("The predicted times leave out the dropped calls.")
        return a, b
    for side, steps in zip((a, b), ended, strict=True):
        if not steps and side.tables.steps["complete"].any() and _has_dropped(side):
            raise CommtraceError(
                f"no step of {side.path} has all its calls left; a larger --max-size keeps more"
            )
        if not steps:
            raise CommtraceError(
                f"{side.path} finished no step, and the other run did; steps are counted by the optimizer, "
                "or by commtrace.step()"
            )
        if idle := set(side.ranks) - set(side.tables.steps.filter("complete")["rank"].unique()):
            notes.append(f"In {side.path}, no step ended on {name_ranks(idle)}, so no step has those calls.")
    if (_has_dropped(a) or _has_dropped(b)) and (shared := sorted({*ended[0]} & {*ended[1]} - {0})):
        named = Numbers.of(pl.Series(shared)).abridged()
        notes.append(f"The comparison covers steps {named}, whose calls both runs still have.")
        return replace(a, steps=shared), replace(b, steps=shared)
    count = min(map(len, ended))
    if count == 1 and not (_has_dropped(a) or _has_dropped(b)):
        notes.append("A run has only one step, so first steps are compared, with their set-up.")
    chosen = slice(min(count - 1, 1), count)
    if len(ended[0]) != len(ended[1]):
        name, steps = ("A", ended[0]) if len(ended[0]) > count else ("B", ended[1])
        how = "has more steps with calls" if _has_dropped(a) or _has_dropped(b) else "is longer"
        notes.append(
            f"{name} {how}. Left out are its steps {Numbers.of(pl.Series(steps[count:])).abridged()}."
        )
    return replace(a, steps=ended[0][chosen]), replace(b, steps=ended[1][chosen])


def _has_dropped(side: ComparedRun) -> bool:
    return bool(side.tables.ranks["dropped_collectives"].sum())


def _ended_steps(side: ComparedRun) -> list[int]:
    """Those that every rank which counts steps has ended, from the first whose calls were all kept."""
    tables = side.tables
    ended = tables.steps.filter("complete", pl.col("rank").is_in(side.ranks))
    steps = ended.filter(pl.len().over("step") == pl.col("rank").n_unique())["step"].unique().sort()
    limited = tables.ranks.filter(pl.col("dropped_collectives") > 0)["rank"]
    if not limited.is_empty():
        calls = tables.collectives.select("rank", "step").filter(pl.col("rank").is_in(limited.implode()))
        cut = calls.group_by("rank").agg(pl.min("step"))["step"].max()
        steps = steps.filter(steps > cut) if cut is not None else steps
    return steps.to_list()


def _sites(side: ComparedRun) -> dict[tuple, _Site]:
    """A site is known by its function and the text of its line, which stay when the line or file moves."""
    is_chosen = pl.col("rank").is_in(side.ranks)
    if side.steps is not None:
        is_chosen &= pl.col("step").is_in(side.steps)
    time: pl.Expr = pl.when(~on_backend(side.tables.groups, "fake")).then(pl.col("done_ns") - CALL_START)
    if side.tables.replays.height:
        # The sites add up to the total, so calls that have only their replay's span share it evenly.
        time = pl.when(IS_BOUNDED).then(time // IS_BOUNDED.sum().over("rank", "replay_id")).otherwise(time)
    sums = (
        pl.when(amount.count() > 0).then(amount.cast(pl.Int128).sum()).alias(name)
        for name, amount in {"bytes": CALL_BYTES, **{name: pl.col(name) for name in _MEASURES[2:]}}.items()
    )
    measures = [pl.len().alias("calls"), *sums]
    sites = [
        batch.lazy()
        .filter(is_chosen)
        .with_columns(time_ns=time)
        .group_by(*_WHAT, *_WHERE, maintain_order=True)
        .agg(measures)
        .collect()
        for batch in batches(
            side.tables.collectives.with_columns(transfer_ns=pl.lit(side.predicted_ns, pl.Int64))
        )
    ]
    if side.steps is None:
        dropped = side.tables.dropped_totals.filter(is_chosen, ~pl.col("is_redistribution"))
        time = pl.when(~on_backend(side.tables.groups, "fake")).then("time_ns")
        sites.append(dropped.select(*_WHAT, *_WHERE, "calls", "bytes", time_ns=time))
    rows = pl.concat(sites, how="diagonal_relaxed")
    rows = rows.with_columns(pl.col("cause_detail").cast(pl.String).str.replace_all(r"\b\d+\b", "*"))

    divisor = len(side.ranks) * len(side.steps or [0])
    descriptions: dict[tuple, dict[str, Any]] = {}
    parts = defaultdict(list)
    for row in rows.iter_rows(named=True):
        key = *(row[name] for name in _WHAT), row["_function"], "".join((row["_code"] or "").split())
        descriptions.setdefault(key, {name.lstrip("_"): row[name] for name in (*_WHAT, *_WHERE)})
        parts[key].append({n: None if row[n] is None else Fraction(row[n], divisor) for n in _MEASURES})
    return {key: _Site(description, _total(parts[key])) for key, description in descriptions.items()}


def _changes(
    before: dict[tuple, _Site], after: dict[tuple, _Site], measures: Sequence[str], tolerance: Fraction
) -> Iterator[dict[str, Any]]:
    def row(change: str, site: _Site, old: Figures, new: Figures) -> dict[str, Any]:
        figures = {"a": old, "b": new, "difference": _difference(old, new)}
        return {
            "change": change,
            **site.description,
            **{k: _numbers(v, measures) for k, v in figures.items()},
        }

    # The same calls from a line that was reworded, or put into another function, have only moved.
    unpaired = defaultdict(list)
    for key, site in before.items():
        if key not in after:
            unpaired[site.identity_if_moved()].append(site)
    for key, site in after.items():
        alike = [before[key]] if key in before else unpaired[site.identity_if_moved()]
        if not alike:
            yield row("appeared", site, _NOTHING, site.figures)
            continue
        old, new = alike.pop().figures, site.figures
        # Times always differ a little.
        margins = {name: tolerance if name == "time_ns" else Fraction(0) for name in measures}
        if any(_grew(old[name], new[name], margin) for name, margin in margins.items()):
            yield row("grew", site, old, new)
        elif any(_grew(new[name], old[name], margin) for name, margin in margins.items()):
            yield row("shrank", site, old, new)
    for sites in unpaired.values():
        yield from (row("vanished", site, site.figures, _NOTHING) for site in sites)


def _grew(old: Fraction | None, new: Fraction | None, tolerance: Fraction) -> bool:
    return old is not None and new is not None and new > old * (1 + tolerance)


def _total(parts: Sequence[Figures]) -> Figures:
    known = {name: [value for part in parts if (value := part[name]) is not None] for name in _MEASURES}
    return {name: sum(values, Fraction(0)) if values or not parts else None for name, values in known.items()}


def _difference(old: Figures, new: Figures) -> Figures:
    pairs = ((name, old[name], new[name]) for name in _MEASURES)
    return {name: None if was is None or now is None else now - was for name, was, now in pairs}


def _numbers(figures: Figures, measures: Sequence[str]) -> dict[str, float | None]:
    values = ((name, figures[name]) for name in measures)
    return {name: None if v is None else int(v) if v.denominator == 1 else float(v) for name, v in values}


def _describe(side: ComparedRun, total: Figures, measures: Sequence[str]) -> dict[str, Any]:
    return {"path": side.path, "ranks": len(side.ranks), "steps": side.steps, **_numbers(total, measures)}
