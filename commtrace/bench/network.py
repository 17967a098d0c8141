"""Times each operation by size on groups within and across hosts, for `bench --save-network`."""

import socket
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from commtrace.analysis.network.curves import Measurement
from commtrace.bench.ranks import Ranks

_OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send")
_BUDGET_NS = 70e9
_LARGEST_BYTES = {"cpu": 64 << 20, "cuda": 512 << 20}
# Larger steps do below a megabyte, where the latency rules.
_SIZES = (1 << 10, 1 << 14, 1 << 16, 1 << 18, *(1 << power for power in range(20, 30)))
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 9
# A round repeats its call for about this long. That hides the start, and uses up a shaped link's burst.
_ROUND_NS, _MOST_REPEATS = 20e6, 20
_DTYPE = {"cpu": torch.float32, "cuda": torch.bfloat16}

Partition = list[list[int]]


def partitions(hosts: list[str]) -> list[Partition]:
    """Ways to split the ranks, whose hosts these are, into groups of one shape, as a mesh's dimensions do."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    members, local = list(by_host.values()), min(map(len, by_host.values()))
    shapes = [(1, count) for count in _few_counts(local)]
    shapes += [(count, each) for count in _few_counts(len(members)) for each in sorted({1, local})]
    return [
        [
            sorted(rank for own in members[host : host + count] for rank in own[first : first + each])
            for host in range(0, len(members) - count + 1, count)
            for first in range(0, local - each + 1, each)
        ]
        for count, each in shapes
    ] or [[list(range(len(hosts)))]]


def _few_counts(most: int) -> list[int]:
    """Two, all, and a power of two between them, so that the formula has a trend to follow."""
    return sorted({2, 1 << (most.bit_length() // 2), most} - {1}) if most > 1 else []


def measure_network(ranks: Ranks, advance: Callable[[str, int, int], None]) -> list[Measurement]:
    """All groups of a partition run at once, so links that they share count as shared."""
    hosts = ranks.gather(socket.gethostname())
    splits = partitions(hosts)
    measurements, done, total = [], 0, len(splits) * len(_OPS)
    deadline = time.perf_counter_ns() + _BUDGET_NS
    for split in splits:
        group, _ = dist.new_subgroups_by_enumeration(split)
        members = next((each for each in split if dist.get_rank() in each), [])
        for op in _OPS:
            # A message passes between the ends of a group, which two ranks show as well as more.
            if op != "send" or len(split[0]) == 2:
                shape = len(split[0]), len({hosts[rank] for rank in split[0]})
                budget = (deadline - time.perf_counter_ns()) / (total - done)
                for size, taken in _sweep(op, group, members, shape[0], ranks, budget):
                    measurements.append(Measurement(op, *shape, size, taken))
            done += 1
            advance("Measuring the network", done, total)
    return measurements


def _sweep(
    op: str, group: dist.ProcessGroup, members: list[int], count: int, ranks: Ranks, budget_ns: float
) -> Iterator[tuple[int, float]]:
    """Larger and larger calls, until the next would not fit the time. All ranks decide alike."""
    dtype = _DTYPE[ranks.device.type]
    (left,) = ranks.largest([int(budget_ns)])
    for size in (size for size in _SIZES if size <= _LARGEST_BYTES[ranks.device.type]):
        began, chunk = time.perf_counter_ns(), max(size // dtype.itemsize // count, 1)
        whole = torch.zeros(chunk * count, dtype=dtype, device=ranks.device)
        call = _call(op, whole, group, members) if members else lambda: None
        warm_up = _round(call, 1, ranks)
        repeats = int(min(max(_ROUND_NS / warm_up, 1), _MOST_REPEATS))
        rounds = int(min(max(left / 16 / (warm_up * repeats), _FEWEST_ROUNDS), _MOST_ROUNDS))
        # Other work on a host only ever adds time.
        taken = min(_round(call, repeats, ranks) for _ in range(rounds))
        yield whole.nbytes, taken
        left -= ranks.largest([time.perf_counter_ns() - began])[0]
        if left < (_FEWEST_ROUNDS + 1) * taken * (2 if size >= 1 << 20 else 4):
            return


def _round(call: Callable[[], object], repeats: int, ranks: Ranks) -> float:
    ranks.barrier()
    start = time.perf_counter_ns()
    for _ in range(repeats):
        call()
    ranks.synchronize()
    return max(ranks.largest([time.perf_counter_ns() - start])[0], 1) / repeats


def _call(op: str, whole: torch.Tensor, group: dist.ProcessGroup, members: list[int]) -> Callable[[], object]:
    if op == "all_reduce":
        return lambda: dist.all_reduce(whole, group=group)
    if op == "broadcast":
        return lambda: dist.broadcast(whole, members[0], group)
    if op == "send":
        is_first = dist.get_rank() == members[0]
        return lambda: (
            dist.send(whole, members[1], group) if is_first else dist.recv(whole, members[0], group)
        )
    if op == "all_to_all":
        received = torch.empty_like(whole)
        return lambda: dist.all_to_all_single(received, whole, group=group)
    part = whole.new_zeros(whole.numel() // len(members))
    # Recent releases of torch warn of the older names.
    if op == "all_gather":
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return lambda: gather(whole, part, group)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return lambda: scatter(part, whole, group=group)
