"""Names each match by what it is, so that its `match_id` is the same in every reading of a run.

An id is a hash of the group, and of the two ranks for a message, plus the call's position there.
"""

import hashlib
from collections import Counter

import numpy as np
import polars as pl

from commtrace.analysis.calls import Ints, integers, is_op

# JSON's readers keep 53 bits of an integer.
_IDS = 1 << 53
# The golden section of all ids, whose multiples lie far apart.
_STRIDE = 0x13C6EF372FE94F


def match_ids(
    calls: pl.DataFrame, groups: pl.DataFrame, matches: pl.Series, positions: pl.Series
) -> pl.Series:
    """The id of each call. `matches` are their dense numbers, and `positions` has a place for each of those.

    A send goes by its own `seq`. Anything else has no id where its position is null.
    """
    numbers, rows = integers(matches, -1), np.zeros(len(positions) + 1, np.int64)
    rows[numbers] = np.arange(len(numbers))
    sends = calls.select(is_op("send").arg_true()).to_series().to_numpy()
    rows[numbers[sends]] = sends
    one_each = calls.select("group", "op", "operator", "rank", "peer", "seq")[rows[:-1]]

    rank, peer, position = pl.col("rank").cast(pl.Int64), pl.col("peer").cast(pl.Int64), pl.lit(positions)
    names = one_each.filter(is_op("custom"))["operator"].unique().drop_nulls()
    parts = one_each.select(
        group=_looked_up("group", _group_hashes(groups, one_each["group"])),
        name=pl.when(is_op("custom")).then(_looked_up("operator", {name: _hash(name) for name in names})),
        strides=pl.when(is_op("send"))
        .then(rank * 2**24 + peer + 1)
        .when(is_op("recv"))
        .then(peer * 2**24 + rank + 1)
        .when(is_op("custom"))
        .then(position),
        place=pl.when(is_op("send", "custom")).then("seq").otherwise(position),
    )
    group, name, strides, place = (integers(column, 0) for column in parts)
    ids: Ints = (group + name + strides * _STRIDE + place) % _IDS
    return pl.Series("match_id", ids).scatter(parts["place"].is_null().arg_true(), None).gather(matches)


def _group_hashes(groups: pl.DataFrame, used: pl.Series) -> dict[str, int]:
    """By label. A label itself will not do: it changes when a later group takes the same name."""
    hashes = {label: _hash(label) for label in used.unique()}
    generations: Counter[str] = Counter()
    for label, name, members in groups.drop_nulls("group").select("group", "name", "ranks").iter_rows():
        identity = f"{name!r} {members}"
        generations[identity] += 1
        hashes[label] = _hash(f"{identity} {generations[identity]}")
    return hashes


def _looked_up(column: str, hashes: dict[str, int]) -> pl.Expr:
    return pl.col(column).replace_strict(hashes, default=0, return_dtype=pl.Int64) if hashes else pl.lit(0)


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") % _IDS
