"""Events come in pairs, and a trouble that flickers is told once."""

import math
import random

from commtrace.watch.events import Alerts, Sighting
from commtrace.watch.snapshot import Trouble


def seen(kind, *ranks, proof=0.0, category="problem"):
    return Sighting(Trouble(category, kind, ranks, "text"), proof)


def told(rounds):
    alerts = Alerts()
    return [
        (now, event.state, event.trouble.kind, *event.trouble.ranks)
        for now, sightings in enumerate(rounds)
        for event in alerts.update(sightings, now)
    ]


def test_a_flicker_neither_ends_nor_repeats_it():
    dead = [seen("dead", 1)]
    assert told([dead, [], dead, [], [], dead, [], [], []]) == [
        (0, "began", "dead", 1),
        (8, "ended", "dead", 1),
    ]


def test_proof_must_be_unbroken_and_of_the_same_trouble():
    absent, dead = [seen("never_arrived", 1, proof=2)], [seen("dead", 1, proof=2)]
    assert told([absent, absent, [], absent, dead, dead, dead]) == [(6, "began", "dead", 1)]


def test_a_stuck_rank_is_one_problem_whichever_call_has_waited_longest():
    rounds = [[seen(kind, 1, proof=2)] for kind in ("never_arrived", "unmatched_recv") * 4]
    assert told(rounds) == [(2, "began", "never_arrived", 1)]


def test_a_slight_sighting_keeps_one_going_and_begins_none():
    slight, serious = ([seen("slow_rank", 1, proof=proof, category="slowdown")] for proof in (math.inf, 0))
    assert told([slight, serious, *[slight] * 5]) == [(1, "began", "slow_rank", 1)]


def test_one_that_spreads_names_the_new_rank_and_one_that_shrinks_is_no_news():
    rounds = [[seen("dead", 1)], [seen("dead", 1, 2)], [seen("dead", 1)]]
    assert told(rounds) == [(0, "began", "dead", 1), (1, "began", "dead", 1, 2)]


def test_whatever_is_found_each_beginning_has_one_end():
    for seed in range(50):
        draw, alerts, events = random.Random(seed), Alerts(), []
        for now in range(60):
            found = [
                seen(
                    draw.choice("ab"),
                    *sorted(draw.sample(range(4), draw.randrange(3))),
                    proof=draw.randrange(2),
                )
                for _ in range(draw.randrange(3))
            ]
            events += alerts.update(found, now)
        going = set()
        for event in (*events, *alerts.end_all("over")):
            key = event.trouble.kind, event.trouble.ranks
            assert (key in going) == (event.state == "ended"), seed
            going ^= {key}
        assert events and not going
