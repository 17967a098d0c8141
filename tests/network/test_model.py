import numpy as np
import pytest

from commtrace.analysis.network.curves import Measurement, Shape, curves_of
from commtrace.analysis.network.model import Network
from commtrace.analysis.network.sources import PRESETS, load_network
from tests.network.support import ring, ring_ns

MB = 10**6


def predicted(network, op, ranks, hosts, size):
    estimate = network.estimate(op, Shape(ranks, hosts), np.array([float(size)]))
    return estimate.latency_ns + estimate.moving_ns[0], bool(np.all(estimate.is_interpolated))


@pytest.mark.parametrize(
    ("op", "ranks", "size", "is_interpolated"),
    [
        ("all_reduce", 4, 3 * MB, True),
        ("all_reduce", 4, 5000 * MB, False),
        ("all_reduce", 4, 8, False),
        ("all_reduce", 3, 3 * MB, False),
        ("all_reduce", 16, 30 * MB, False),
        ("all_gather", 4, 300 * MB, False),
        ("broadcast", 4, 300 * MB, False),
    ],
)
def test_an_ideal_ring_is_recovered_beyond_its_measurements(op, ranks, size, is_interpolated):
    network = Network("ring", ring(["all_reduce"], [(2, 1), (4, 1)]))
    expected = pytest.approx(ring_ns(op, ranks, size), rel=0.01)
    assert predicted(network, op, ranks, 1, size) == (expected, is_interpolated)


def test_a_hosts_ranks_pool_their_links_in_a_ring_but_not_in_an_all_to_all():
    network = Network("ring", ring(["all_reduce"], [(8, 1)]), link=1e9)
    across = 1000 * MB / 0.95
    assert predicted(network, "all_gather", 4, 4, 1000 * MB)[0] == pytest.approx(across * 3 / 4, rel=0.01)
    assert predicted(network, "all_gather", 32, 4, 1000 * MB)[0] == pytest.approx(across * 31 / 256, rel=0.01)
    assert predicted(network, "all_to_all", 32, 4, 1000 * MB)[0] == pytest.approx(across * 3 / 4, rel=0.01)
    assert predicted(network, "recv", 2, 2, 1000 * MB)[0] == pytest.approx(across, rel=0.01)


def test_no_link_makes_a_ring_faster_than_it_is_within_a_host():
    network = Network("ring", ring(["all_reduce"], [(8, 1)]), link=1e15)
    expected = pytest.approx(ring_ns("all_reduce", 16, 1000 * MB), rel=0.01)
    assert predicted(network, "all_reduce", 16, 2, 1000 * MB)[0] == expected


def test_a_link_rescales_what_was_measured_across_hosts():
    network = Network("ring", ring(["all_reduce"], [(4, 4)], bytes_per_ns=1), link=4e9 / 0.95)
    expected = pytest.approx(ring_ns("all_reduce", 4, 100 * MB, bytes_per_ns=4), rel=0.01)
    assert predicted(network, "all_reduce", 4, 4, 100 * MB) == (expected, False)


def test_timings_of_large_calls_alone_do_not_make_small_ones_slow():
    points = [(1 << 29, 1_800_000), (1 << 30, 3_100_000)]
    network = Network("large", curves_of(Measurement("all_reduce", 8, 1, *point) for point in points))
    assert predicted(network, "all_reduce", 8, 1, 1024)[0] < 50_000


def test_the_presets_follow_their_source():
    assert predicted(load_network("h100"), "all_reduce", 8, 1, 512 << 20)[0] == pytest.approx(
        2.111e6, rel=0.03
    )
    for name in PRESETS:
        assert all((np.diff(curve.time_ns[-4:]) > 0).all() for curve in load_network(name).curves)
