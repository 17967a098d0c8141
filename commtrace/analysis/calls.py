"""What the cross-rank analyses need to know about a call, whatever they do with it."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# Stand for a missing time in an array. A difference of two times never overflows with them.
NEVER = 2**62 - 1
ALWAYS = -NEVER

_BATCH_ROWS = 1 << 16


def is_op(*names: str) -> pl.Expr:
    return pl.any_horizontal(pl.col("op").eq_missing(name) for name in names)


IS_POINT_TO_POINT = is_op("send", "recv")
IS_DONE = pl.col("status").eq_missing("done")
# A replayed call with no times of its own: it ran at some point between its `start_ns` and `done_ns`.
IS_BOUNDED = pl.col("_bounded").eq_missing(True)
IS_ROOT = pl.col("peer").eq_missing(pl.col("rank"))
# A call that never reached the device has only the time at which it was issued.
CALL_START = pl.coalesce("start_ns", "issue_ns")
# For `ranks`: neither the size limit nor the edge of a part has cut off the beginning.
HAS_FIRST_CALL = pl.sum_horizontal("dropped_collectives", "_calls_before") == 0

_WIDTHS = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "int32": 4, "int64": 8}
# A sparse tensor's bytes include its indices, and each member supplies as many elements as it has.
_IS_SPARSE = is_op("all_reduce") & pl.any_horizontal(
    pl.col("dtype").eq_missing(dtype) & (pl.col("in_bytes") > pl.col("in_numel") * width)
    for dtype, width in _WIDTHS.items()
)

# The element count that all members must give alike. An all-to-all has none.
SHARED_NUMEL = (
    pl.when(is_op("all_gather", "scatter", "recv"))
    .then("out_numel")
    .when(~is_op("all_to_all", "barrier", "custom") & ~_IS_SPARSE)
    .then("in_numel")
)


def on_backend(groups: pl.DataFrame, name: str) -> pl.Expr:
    """Whether a call ran on that backend. A group may have one a device, as in `cpu:gloo,cuda:nccl`."""
    backend = pl.col("backend").cast(pl.String).str.to_lowercase()

    def among(pattern: str) -> pl.Expr:
        chosen = groups.filter(backend.str.contains(pattern))["group"]
        return pl.col("group").is_in(chosen.implode()).fill_null(False)

    on_cpu = pl.col("device").eq_missing("cpu")
    return among(f"^{name}$") | (on_cpu & among(f"cpu:{name}")) | (~on_cpu & among(f"(cuda|xpu):{name}"))


def dependencies(groups: pl.DataFrame) -> tuple[pl.Expr, pl.Expr]:
    """`supplies` and `depends`: no member that depends can end before every one that supplies has started."""
    has_data = pl.max_horizontal("in_numel", "out_numel").ne_missing(0)
    skips_nobody = pl.all_horizontal(
        pl.col(name).list.min().ne_missing(0) for name in ("in_splits", "out_splits")
    )
    # Gloo holds a send until the receive is posted. Other backends may buffer it.
    mutual = is_op("all_reduce", "all_gather", "reduce_scatter", "all_to_all") | (
        IS_POINT_TO_POINT & on_backend(groups, "gloo")
    )
    spreads, collects = is_op("broadcast", "scatter"), is_op("reduce", "gather")
    supplies = mutual | is_op("send") | (spreads & IS_ROOT) | collects
    depends = mutual | is_op("recv") | (spreads & ~IS_ROOT) | (collects & IS_ROOT)
    real = ~on_backend(groups, "fake")
    return (
        real & (is_op("barrier") | (supplies & has_data & skips_nobody)),
        real & (is_op("barrier") | (depends & has_data & skips_nobody)),
    )


def group_size(groups: pl.DataFrame) -> pl.Expr:
    """How many ranks take part in a call."""
    sizes = groups.select("group", pl.coalesce("size", pl.col("ranks").list.len()))
    sizes = sizes.filter(pl.col("group").is_not_null(), pl.col("size") > 0).unique("group")
    size = pl.lit(None, pl.Int32)
    if sizes.height:
        size = pl.col("group").replace_strict(
            sizes["group"], sizes["size"], default=None, return_dtype=pl.Int32
        )
    return pl.when(IS_POINT_TO_POINT).then(pl.lit(2, pl.Int32)).otherwise(size)


def by_rank(table: pl.DataFrame) -> dict[int, pl.DataFrame]:
    """Each rank's rows of a table that is ordered by rank, without a copy."""
    slices, first = {}, 0
    for length, rank in table["rank"].rle().struct.unnest().iter_rows():
        slices[rank] = table.slice(first, length)
        first += length
    return slices


def batches(table: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Slices of whole ranks, at least one, so that temporary columns stay small beside a large table."""
    first = end = 0
    for length in table["rank"].rle().struct.field("len"):
        if end - first >= _BATCH_ROWS:
            yield table.slice(first, end - first)
            first = end
        end += length
    yield table.slice(first, end - first)


def match_count(collectives: pl.DataFrame) -> int:
    return int(collectives.select(pl.col("_match").max().fill_null(-1) + 1).item())


def integers(column: pl.Series, missing: int) -> Ints:
    # Filling goes through Polars' query engine, which takes far longer than the rest for one rank's rows.
    column = column.cast(pl.Int64)
    return (column.fill_null(missing) if column.has_nulls() else column).to_numpy()


def clock_numbers(ranks: pl.DataFrame) -> dict[int, int]:
    """Each rank's clock. One that is unknown is shared with nobody."""
    return {
        rank: -1 - rank if clock is None else clock
        for rank, clock in ranks.select("rank", "clock").drop_nulls("rank").iter_rows()
    }
