"""What the model makes of networks that are not ideal rings, beyond their measurements."""

import pytest

from commtrace.analysis.network.call_times import call_times
from commtrace.analysis.network.curves import Measurement, curves_of
from commtrace.analysis.network.model import Network
from tests.network.support import ring, ring_ns, share
from tests.network.test_model import MB, predicted
from tests.support.simulated_jobs import Job

SIZES = [1 << power for power in range(10, 27)]


def network_of(time_ns, shapes, ops=("all_gather",)):
    cases = [(op, *shape, size) for op in ops for shape in shapes for size in SIZES]
    return Network("made up", curves_of(Measurement(*case, time_ns(*case)) for case in cases))


def test_a_change_of_protocol_is_expected_at_the_same_chunk():
    def time_ns(op, ranks, hosts, size):
        return ring_ns(op, ranks, size, bytes_per_ns=50 if size / ranks < 1 << 20 else 200)

    network = network_of(time_ns, [(2, 1), (8, 1)])
    for size in (2 << 20, 4 << 20):
        expected = pytest.approx(time_ns("all_gather", 4, 1, size), rel=0.01)
        assert predicted(network, "all_gather", 4, 1, size)[0] == expected


def test_one_curves_last_bend_does_not_set_its_rate_beyond():
    def time_ns(op, ranks, hosts, size):
        return ring_ns(op, ranks, size) * (1.5 if (ranks, size) == (4, SIZES[-2]) else 1)

    network = network_of(time_ns, [(2, 1), (4, 1), (8, 1)])
    expected = pytest.approx(ring_ns("all_gather", 4, 1000 * MB), rel=0.01)
    assert predicted(network, "all_gather", 4, 1, 1000 * MB)[0] == expected


@pytest.mark.parametrize("on_a_host", [2, 4, 16])
@pytest.mark.parametrize("is_shared", [False, True])
def test_measurements_show_whether_a_hosts_ranks_share_one_link(is_shared, on_a_host):
    def time_ns(op, ranks, hosts, size):
        return 10_000 + size * share(op, ranks) / (1 if is_shared else ranks / hosts)

    network = network_of(time_ns, [(8, 8), (64, 8)])
    expected = pytest.approx(time_ns("all_gather", 8 * on_a_host, 8, 50 * MB), rel=0.08)
    assert predicted(network, "all_gather", 8 * on_a_host, 8, 50 * MB)[0] == expected


@pytest.mark.parametrize("ranks", [4, 8])
def test_a_runs_losses_do_not_set_the_rate_of_its_all_reduce(ranks):
    loss = curves_of([Measurement("all_reduce", 8, 1, 4, ring_ns("all_reduce", 8, 4))])
    network = Network("fsdp", [*loss, *ring(["all_gather"], [(8, 1)])])
    expected = pytest.approx(ring_ns("all_reduce", ranks, 25 * MB), rel=0.02)
    assert predicted(network, "all_reduce", ranks, 1, 25 * MB) == (expected, False)


def test_a_network_of_small_calls_says_so():
    tables = Job(steps=2, ranks_per_host=4).tables()
    small = Network("short", curves_of([Measurement("all_reduce", 4, 1, 8, 9000)]))
    assert "short has only small calls within a host" in " ".join(call_times(tables, small).notes)
    assert call_times(tables, Network("whole", ring(["all_reduce"], [(4, 1)]))).notes == []
