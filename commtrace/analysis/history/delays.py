"""Find the ranks that worked longer than their peers, by the rules that single steps are judged by.

A stretch of many steps shows a delay in one of three ways. If even its least work is too long, every step was
slow. If only its most work is, one step paused. If only its mean is, some steps were slow.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from commtrace.analysis.calls import Flags, Floats, Ints
from commtrace.analysis.history.stretches import Stretches
from commtrace.analysis.slowdowns import outliers
from commtrace.analysis.slowdowns.episodes import episodes
from commtrace.analysis.slowdowns.outliers import quantile
from commtrace.analysis.slowdowns.suspect import LEAST_SHARE
from commtrace.analysis.slowdowns.work import FEWEST_COLLECTIONS, PLAIN_PAUSE, SHORTEST_PAUSE

_FEWEST_FOR_A_HABIT = 3


@dataclass(frozen=True)
class Delay:
    kind: str
    rows: Ints  # of the ranks that it names
    amounts: Floats  # by rank and stretch: the extra work, as a mean of a step
    at_fault: bool


class Delays:
    """`first` and `last` are the steps of each cell that are concerned, and `size` is that of one delay."""

    def __init__(self, run: Stretches) -> None:
        self._run, self._least = run, LEAST_SHARE * run.usual_length
        self.first, self.last = (np.tile(steps, (len(run.ranks), 1)) for steps in (run.first, run.last))
        excess, peak, is_rare = self._excesses()
        self.size = self._in_every_step(excess)
        self.is_steady = self.size > 0
        self.steady = np.where(self.is_steady, self.size, self._at_the_ends(excess))
        self.occasional = self._in_some_steps(
            np.where(is_rare, np.nan, excess - self.steady), peak - self.size
        )

    def _excesses(self) -> tuple[Floats, Floats, Flags]:
        """Of the mean work and of the most, and where work that all ranks rarely do can explain them."""
        run = self._run
        mean, most = run.expected(run.work), run.expected(run.most_work)
        excess, peak = run.work - mean, run.most_work - most
        # Such work, as compiling is, takes a very different time on each rank.
        usual = np.array([run.quantile(row, 0.1) for row in mean])[:, None]
        is_rare = most - usual > np.fmax(peak, run.usual_length)
        shared = np.fmax(mean - run.expected(run.least_work), (most - usual) / run.width)
        return excess, np.where(is_rare, np.nan, peak), is_rare & (excess < shared)

    def _in_every_step(self, excess: Floats) -> Floats:
        run = self._run
        floor = run.least_work - run.expected(run.least_work)
        if len(run.stages) > 1:
            # A stage is judged by its usual, and the least of many steps is below that of a few.
            usual = np.array([run.low_quartile(row) for row in run.work])[:, None]
            floor = np.minimum(floor, np.fmax(excess, run.work - usual))
        is_late = np.zeros(floor.shape, bool)
        for era in run.eras():
            is_late[:, era] = outliers.lasting(floor[:, era], self._least)
            # One wide stretch is enough, and so is a narrow one that carries on from the era before.
            noise = outliers.deviation(np.diff(floor[:, era]) / np.sqrt(2))
            is_far = floor[:, era] > max(self._least, outliers.FAR_OUT * noise)
            is_late[:, era] |= is_far & (run.width[era] >= outliers.FEWEST_FOR_A_SPREAD)
        for _ in range(2):
            beside = np.fmax(*_neighbours(np.where(is_late, floor, np.nan)))
            is_late |= (beside > self._least) & (floor > 0.75 * beside)
        sizes = np.where(is_late, np.nan_to_num(floor).clip(1), 0)
        # One step that a peer's pause evens out does not end a delay.
        return np.where(~is_late & (run.width == 1), np.nan_to_num(np.minimum(*_neighbours(sizes))), sizes)

    def _at_the_ends(self, excess: Floats) -> Floats:
        """Where a delay began or ended within a stretch, its sum says in about which step."""
        run, amounts = self._run, np.zeros(excess.shape)
        before, after = _neighbours(np.where(self.is_steady, self.size, np.nan))
        for row, column in np.argwhere(~self.is_steady & (run.width > 1) & ~np.isnan(np.fmax(before, after))):
            cell, begins = (row, column), not np.isnan(after[row, column])
            size, towards = (after[cell], 1) if begins else (before[cell], -1)
            # Its own work is the better measure, since peers have checkpoints, unless it pauses too.
            near = slice(max(column - 1, 0), column + 2)
            pause = np.nanmax(run.most_work[row, near] - run.least_work[row, near]) - size
            values = excess[row] if pause > run.usual_length else run.work[row]
            slow, other = values[column + towards], column - towards
            is_known = 0 <= other < len(values) and not self.is_steady[row, other]
            calm = np.fmin(values[other] if is_known else np.nan, slow - size)
            share = np.clip(np.nan_to_num((values[column] - calm) / (slow - calm)), 0, 1)
            if not (steps := round(share * run.width[column])):
                continue
            if np.isnan(before[cell]):
                self.first[cell] = run.last[column] - steps + 1
            elif not begins:
                self.last[cell] = run.first[column] + steps - 1
            amounts[cell], self.size[cell] = share * size, size
        return amounts

    def _in_some_steps(self, excess: Floats, peak: Floats) -> Floats:
        run = self._run
        shortest, plenty = SHORTEST_PAUSE * run.usual_length, PLAIN_PAUSE * run.usual_length
        # Where half of the ranks turn slow, the others' healthy steps stand out from their later ones.
        is_paused = outliers.pauses(peak, shortest, plenty) & (peak > shortest / 2)
        is_late = np.zeros(excess.shape, bool)
        for era in run.eras():
            if (width := np.median(run.width[era])) > 1:
                least = max(self._least, plenty / width)
                is_late[:, era] = outliers.lasting(excess[:, era], self._least)
                is_late[:, era] |= outliers.pauses(excess[:, era], least, least)
        is_late &= (self.steady == 0) | (excess > self._least)
        excess, peak = np.nan_to_num(excess).clip(0), np.nan_to_num(peak).clip(0)
        amounts = np.maximum(excess * is_late, is_paused * peak / run.width)
        is_alone = self.steady == 0
        is_single = is_alone & is_paused & (amounts * run.width < 1.5 * peak)
        self.first[is_single] = self.last[is_single] = run.longest_step[is_single]
        self.size = np.where(is_alone & (amounts > 0), np.maximum(peak, amounts), self.size)
        return amounts

    def by_cause(self, blamed: Collection[int]) -> Iterator[Delay]:
        """`blamed` are ranks whose calls show that their delays are not planned."""
        run, is_late = self._run, self.steady + self.occasional > 0
        causes = {"garbage_collection": run.gc, "data_loading": run.data}
        causes = {kind: np.nan_to_num(time - run.expected(time)) for kind, time in causes.items()}
        found = {kind: np.zeros(is_late.shape) for kind in (*causes, "slow_rank", "one_rank_work")}
        for amounts in (self.steady, self.occasional):
            for row in np.flatnonzero(amounts.any(1)).tolist():
                left = amounts[row].copy()
                for (kind, time), (first, end) in product(causes.items(), runs(left > 0)):
                    own, width = left[first:end], run.width[first:end]
                    part = np.minimum(time[row, first:end], own)
                    if part @ width >= own @ width / 2:
                        part = own.copy()
                    else:
                        # It can share its stretches with something longer, such as checkpoints.
                        part *= (part >= self._least) & (amounts is self.occasional)
                    found[kind][row, first:end] += part
                    time[row, first:end] -= part
                    own -= part
                is_planned = amounts is self.occasional and left.any() and self._is_planned(row, left, blamed)
                found["one_rank_work" if is_planned else "slow_rank"][row] += left
        # Collections that strike one rank after another make none of them stand out.
        scattered = run.beyond_peers(run.work, run.gc)
        collecting = found.pop("garbage_collection") + scattered * (~is_late & (scattered >= self._least))
        if collecting.any():
            sums = collecting @ run.width
            rows = np.flatnonzero(sums >= sums.max() / 10)
            is_habit = (self.last - self.first + 1)[collecting > 0].sum() >= FEWEST_COLLECTIONS
            yield Delay("garbage_collection", rows, collecting, len(rows) == 1 and bool(is_habit))
        for kind, whole in found.items():
            # The few slow steps at the end of a delay are no trifle, though their stretch's mean is small.
            for episode in episodes(
                np.where(self.steady > 0, np.maximum(whole, self.size * (whole > 0)), whole)
            ):
                amounts = whole * (episode > 0)
                totals = amounts @ run.width
                yield Delay(
                    kind, np.flatnonzero(totals >= totals.max() / 4), amounts, kind != "one_rank_work"
                )

    def _is_planned(self, row: int, amounts: Floats, blamed: Collection[int]) -> bool:
        """It is occasional and outside the backward pass, and is rank 0's or comes with calls of its own."""
        run, cells = self._run, np.flatnonzero(amounts)
        sums = amounts[cells] * run.width[cells]
        peak = (run.most_work - run.work + amounts)[row, cells]
        steps = np.clip(sums / peak.clip(1), 1, run.width[cells]).sum()
        is_rare = 2 * steps <= run.last[cells[-1]] - run.first[cells[0]] + 1
        if not (is_rare if len(cells) >= _FEWEST_FOR_A_HABIT else steps < _FEWEST_FOR_A_HABIT):
            return False
        if run.ranks[row] == 0:
            backward = run.backward[row] - run.quantile(run.backward[row], 0.5)
            return bool(np.nansum(backward[cells] * run.width[cells]) < sums.sum() / 2)
        has_own_calls = run.calls[row, cells] > quantile(run.calls[row], 0)
        return len(cells) > 1 and run.ranks[row] not in blamed and 2 * has_own_calls.sum() > len(cells)


def _neighbours(values: Floats) -> tuple[Floats, Floats]:
    """For each cell, the value before it in its row and the value after."""
    padded = np.pad(values, ((0, 0), (1, 1)), constant_values=np.nan)
    return padded[:, :-2], padded[:, 2:]


def runs(flags: Flags) -> list[list[int]]:
    """The first index and the end of each run of true values."""
    edges: list[list[int]] = (
        np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()
    )
    return edges
