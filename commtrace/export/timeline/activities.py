"""The tracks that say what a rank was doing: its phases, modules, microbatches and pauses.

Recorded spans are drawn as they are. The rest is pieced together from the calls, and then reaches only from
the first call of a phase or a module to its last.
"""

from collections.abc import Callable, Iterator
from functools import partial

import polars as pl

from commtrace.analysis.calls import CALL_START, IS_BOUNDED, IS_POINT_TO_POINT, is_op
from commtrace.export.timeline.lanes import Arguments, Slices, in_lanes, table_in_lanes
from commtrace.export.timeline.model import Lanes
from commtrace.export.windows import Piece, windows_of_steps

_PAUSES = {"gc": "garbage collection", "data": "data fetch"}

_KIND, _PHASE, _MODULE = (pl.col(name).cast(pl.String) for name in ("kind", "phase", "module"))
_OF_MICROBATCH = pl.col("microbatch").is_not_null()
_OF_PIPELINE = IS_POINT_TO_POINT & _OF_MICROBATCH
# These are made on behalf of work that comes later, or at a time that is unknown.
_IS_OUT_OF_PLACE = _OF_PIPELINE | pl.col("cause_detail").eq_missing("prefetch") | IS_BOUNDED
_IS_IN_PLACE = ~_IS_OUT_OF_PLACE & CALL_START.is_not_null()

# A layer is a path up to its first number, such as `model.layers.3`, and a part is the next name in it.
_LAYER = r"^((?:[^.]*\.)*?[0-9]+)(?:\.([^.]+)|$)"
_PHASE_LEVELS = (
    pl.when(_PHASE != "other").then(_PHASE.replace("recompute", "backward")),
    pl.when(_PHASE == "recompute").then(_PHASE),
)
_MODULE_LEVELS = (
    pl.coalesce(_MODULE.str.extract(_LAYER, 1), _MODULE.replace("", "the root module")),
    _MODULE.str.extract(_LAYER, 2),
)


def activity_tracks(calls: pl.DataFrame, spans: pl.DataFrame) -> Iterator[Lanes]:
    """For one rank, from the top down."""
    is_pause = _KIND.is_in(list(_PAUSES))
    phases = spans.filter(~is_pause)
    microbatches = phases.filter(_OF_MICROBATCH)
    # A device runs behind its host, and a replayed graph has no spans at all.
    on_device = calls["device_ns"].count() > 0
    yield _recorded("phases on the host" if on_device else "phases", phases, _KIND, "phase")
    if on_device or phases.is_empty():
        yield _pieced("phases", calls, _IS_IN_PLACE, partial(_stretches, _PHASE_LEVELS, "phase"))
    for (stage,), own in microbatches.sort("stage", maintain_order=True).group_by(
        "stage", maintain_order=True
    ):
        yield _recorded(_stage_track(stage), own, _microbatch_name(_KIND), "microbatch")
    if microbatches.is_empty():
        for stage in calls["stage"].drop_nulls().unique().sort():
            is_own = _OF_PIPELINE & (pl.col("stage") == stage)
            yield _pieced(_stage_track(stage), calls, is_own, _between_transfers)
    in_module = _IS_IN_PLACE & pl.col("module").is_not_null()
    yield _pieced("modules", calls, in_module, partial(_stretches, _MODULE_LEVELS, "module"))
    yield _recorded("pauses", spans.filter(is_pause), _KIND.replace(_PAUSES), "pause")


def _stage_track(stage: int | None) -> str:
    return "microbatches" if stage is None else f"microbatches: stage {stage}"


def _microbatch_name(phase: pl.Expr) -> pl.Expr:
    """`F3` or `B3`, as pipeline schedules are written. A slice has room for little more."""
    return pl.format("{}{}", phase.str.head(1).str.to_uppercase().fill_null(""), "microbatch")


def _recorded(track: str, spans: pl.DataFrame, name: pl.Expr, category: str) -> Lanes:
    return Lanes(
        track, table_in_lanes(spans, spans, name=name.fill_null("unnamed"), category=pl.lit(category))
    )


def _pieced(
    track: str, calls: pl.DataFrame, is_chosen: pl.Expr, draw: Callable[[pl.LazyFrame], pl.LazyFrame]
) -> Lanes:
    def slices(window: pl.DataFrame) -> Slices:
        return Slices(draw(window.lazy().filter(is_chosen)).collect())

    def pieces() -> Iterator[Piece[Slices]]:
        for window in windows_of_steps(calls):
            if (start_ns := window.select(CALL_START.filter(is_chosen).min()).item()) is not None:
                yield Piece(start_ns, partial(slices, window))

    return Lanes(track, in_lanes(pieces(), Arguments([]), nested=True))


def _stretches(levels: tuple[pl.Expr, pl.Expr], category: str, calls: pl.LazyFrame) -> pl.LazyFrame:
    """A slice for each stretch of calls with one name, and below it one for each with the same second name.

    A slice ends where the next call starts, at the latest, so a call that runs on cannot hide what follows.
    """
    turn = pl.col("step").rle_id()
    calls = calls.select(
        "step",
        # A module's forward and backward are apart even when no call comes between them.
        phase=_PHASE if category == "module" else pl.lit(""),
        outer=levels[0],
        inner=levels[1],
        start_ns=CALL_START.cum_min(reverse=True).over(turn),
        end_ns=pl.max_horizontal(CALL_START, "done_ns"),
    ).with_columns(next_ns=pl.col("start_ns").shift(-1).over(turn))
    return pl.concat(
        calls.group_by(pl.struct("step", "phase", *names).rle_id().alias("stretch"), maintain_order=True)
        .agg(
            pl.first("start_ns"),
            name=pl.first(names[-1]),
            end_ns=pl.min_horizontal(pl.max("end_ns"), pl.last("next_ns")),
        )
        .filter(pl.col("name").is_not_null(), pl.col("end_ns") > pl.col("start_ns"))
        .with_columns(row=len(names), category=pl.lit(category))
        for names in (["outer"], ["outer", "inner"])
    )


def _between_transfers(calls: pl.LazyFrame) -> pl.LazyFrame:
    """From the arrival of a microbatch to its sending on. At the pipeline's ends only one is known."""
    moment = pl.when(is_op("recv")).then("done_ns").otherwise(CALL_START)
    # A step can run the schedule several times.
    turn = pl.int_range(pl.len()).over("step", "phase", "microbatch", "op")
    return (
        calls.group_by("step", "phase", "microbatch", turn.alias("turn"), maintain_order=True)
        .agg(start_ns=moment.min(), end_ns=moment.max())
        .with_columns(row=0, name=_microbatch_name(_PHASE), category=pl.lit("microbatch"))
    )
