"""Find transfers that take longer than like ones elsewhere or earlier, and the host that they have in common.

A link here is a group, or a pair of ranks that exchange messages.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from commtrace.analysis.calls import Flags, Floats
from commtrace.analysis.slowdowns import outliers
from commtrace.analysis.slowdowns.lopsided import lopsided_groups
from commtrace.analysis.slowdowns.own_work import OwnWork
from commtrace.analysis.slowdowns.suspect import Suspect
from commtrace.analysis.slowdowns.transfers import Link, Transfers, timed_transfers
from commtrace.tables.text import name_ranks

_LEAST_RATIO = 1.5
# A call far smaller than the slow ones takes only latency, so it clears no host.
_SMALLEST_WITNESS = 1 / 16
_REMEMBERED_PARTS = 16
_SITE = ("op", "bytes", "members", "hosts", "mesh_dim", "source")


@dataclass(frozen=True)
class _Comparison:
    """Matrices of links by windows."""

    taken: Floats
    usual: Floats
    is_slow: Flags


class UsualTransfers:
    """Remembers each call's usual time from one part of a run to the next, so that a link that stays slow
    for longer than a part is still compared with its past."""

    def __init__(self) -> None:
        self._parts: list[pl.DataFrame] = []

    def including(self, usual: pl.DataFrame) -> pl.DataFrame:
        """Takes a part's `best` time for each `site`, and returns the lesser of it and the earlier one."""
        if self._parts:
            earlier = pl.concat(self._parts).group_by("site").agg(earlier=pl.median("best"))
            usual = usual.join(earlier, "site", "left").select(
                "site", best=pl.min_horizontal("best", "earlier")
            )
        if len(self._parts) < _REMEMBERED_PARTS:
            self._parts.append(usual)
        return usual


def link_suspects(
    own: OwnWork, blamed: Collection[int], earlier: UsualTransfers | None = None
) -> Iterator[Suspect]:
    transfers = timed_transfers(own)
    if transfers.matches.is_empty():
        return
    comparison = _compare(transfers, own.work.shape[1], earlier or UsualTransfers())
    slow = np.flatnonzero(comparison.is_slow.any(1))
    for links in _sharing_a_host(transfers.links, slow.tolist()):
        yield _suspect(transfers, comparison, links)
    # A late rank also makes members end at different times.
    unexplained = [n for n, link in enumerate(transfers.links) if link.ranks.isdisjoint(blamed)]
    if not len(slow):
        yield from lopsided_groups(own, transfers, unexplained)


def _compare(transfers: Transfers, windows: int, earlier: UsualTransfers) -> _Comparison:
    """A call's usual time is that of the quicker links, in their quicker windows.

    Calls that share a link slow each other down, so each window is judged by its quickest one.
    """
    site = pl.struct(pl.col(_SITE).to_physical()).hash()
    matches = transfers.matches.select("link", "column", "time", site=site)
    # One key, since grouping by several takes far more time and memory.
    series = pl.struct("link", "site").hash()
    matches = matches.with_columns(series=series, cell=series ^ pl.col("column").hash())
    cells = matches.group_by("cell").agg(
        pl.first("link", "column", "site", "series"), pl.sum("time"), quickest=pl.min("time")
    )
    quick = pl.col("quickest").quantile(0.25, "lower")
    usual = cells.group_by("series").agg(pl.first("site"), quick).group_by("site").agg(best=quick)
    cells = cells.join(earlier.including(usual), "site")
    times, where = (
        np.zeros((2, len(transfers.links), windows)),
        (cells["link"].to_numpy(), cells["column"].to_numpy()),
    )
    np.add.at(times[0], where, cells["time"].to_numpy())
    np.add.at(times[1], where, (cells["time"] * cells["best"] / cells["quickest"]).to_numpy())
    taken, usual_time = np.where((times > 0).all(0), times, np.nan)
    ratios = np.log(taken / usual_time)
    is_slow = np.zeros(ratios.shape, bool)
    # Small calls vary far more than large ones, so each kind of link has its own noise.
    kinds = np.array([hash((link.mesh_dim, len(link.ranks), len(link.hosts))) for link in transfers.links])
    for kind in np.unique(kinds):
        is_slow[kinds == kind] = outliers.lasting(ratios[kinds == kind], np.log(_LEAST_RATIO))
    return _Comparison(taken, usual_time, is_slow & (ratios > 0))


def _sharing_a_host(links: list[Link], slow: list[int]) -> Iterator[list[int]]:
    """The slow links, in sets that each have a host in common."""
    while slow:
        hosts = [host for number in slow for host in sorted(links[number].hosts)]
        commonest = pl.Series(hosts, dtype=pl.String).mode().sort().first()
        together = [number for number in slow if commonest in links[number].hosts] or slow
        yield together
        slow = [number for number in slow if number not in together]


def _suspect(transfers: Transfers, comparison: _Comparison, numbers: list[int]) -> Suspect:
    cells = comparison.is_slow & np.isin(np.arange(len(transfers.links)), numbers)[:, None]
    links, hosts = [transfers.links[n] for n in numbers], _common_hosts(transfers, comparison, numbers)
    members = {rank for link in links for rank in link.ranks}
    ranks = sorted(rank for rank in members if not hosts or transfers.hosts.get(rank) in hosts)
    names = sorted({link.name for link in links})
    named = ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
    ratio = comparison.taken[cells].sum() / comparison.usual[cells].sum()
    text = f"Transfers of {named} take {ratio:.1f} times as long as like ones elsewhere or at other times"
    if len(hosts) == 1:
        text += f". They have {min(hosts)} in common, with {name_ranks(ranks)}"
    else:
        text += f". The groups do not show which host of {name_ranks(ranks)} is at fault"
    excess = np.where(cells, comparison.taken - comparison.usual, 0)
    factors = np.where(cells, comparison.usual / comparison.taken, 1)
    source, by_call = transfers.main_source(cells), transfers.by_call(factors)
    return Suspect("slow_link", ranks, excess, text, source=source, transfer_factor=by_call)


def _common_hosts(transfers: Transfers, comparison: _Comparison, numbers: list[int]) -> frozenset[str]:
    """Those of all the slow links, less those that another link shows to be well."""
    links, matches = transfers.links, transfers.matches
    hosts = frozenset.intersection(*(links[number].hosts for number in numbers))
    windows = comparison.is_slow[numbers].any(0)
    largest = dict(matches.group_by("link").agg(pl.max("bytes").fill_null(0)).iter_rows())
    smallest_slow = max(largest[number] for number in numbers)
    for number, link in enumerate(links):
        taken, usual = (np.nansum(times[number, windows]) for times in (comparison.taken, comparison.usual))
        is_witness = len(link.hosts) > 1 and largest.get(number, 0) >= smallest_slow * _SMALLEST_WITNESS
        if not is_witness or taken >= usual * _LEAST_RATIO or hosts.isdisjoint(link.hosts):
            continue
        # A link that is as slow as ever, like all of its kind, could be slow too.
        alike = (
            other.hosts
            for other in links
            if other.mesh_dim == link.mesh_dim and len(other.ranks) == len(link.ranks)
        )
        cleared = link.hosts - frozenset.intersection(*alike) if windows.mean() > 0.75 else link.hosts
        hosts = hosts - cleared or hosts
    return hosts
