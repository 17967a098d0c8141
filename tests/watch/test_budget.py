"""However dear the analyses are, they leave the watch under half a core."""

from types import SimpleNamespace

import pytest

from commtrace.watch import budget


@pytest.mark.parametrize(("poll", "analysis"), [(0.002, 0.1), (0.05, 1.5), (0.5, 1.5), (0.3, 20)])
def test_the_whole_stays_under_half_a_core(poll, analysis, monkeypatch):
    now = cpu = turns = 0
    monkeypatch.setattr(budget, "time", SimpleNamespace(process_time=lambda: cpu))
    spending, turn = budget.Budget(), budget.Turn()
    while now < 1000:
        spending.begin_round(now)
        before, cpu = cpu, cpu + poll
        if turn.next_time(spending.share_for_analyses, 1) <= now:
            with spending.taking(turn, now):
                cpu, turns = cpu + analysis, turns + 1
        now += max(spending.round_seconds, cpu - before)
    assert cpu < 0.5 * now
    assert turns * analysis > 0.09 * now
