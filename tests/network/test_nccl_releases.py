"""The forms that nccl-tests' output takes in other releases, and under other options."""

import json
import re

import pytest

from commtrace.errors import CommtraceError
from tests.network.support import SIZES, nccl_output, ring_ns, share
from tests.network.test_sources import OPS, check, read

ROW = re.compile(r"(?m)^( +\d+ +\d+ float +\w* +-?\d*?) +(\S+) +(\S+) +(\S+) (\S+) +\S+ +\S+ +\S+ (\S+)$")


def with_figures(text, write):
    """`write` gives the three figures of both halves of each row, from its time, algbw and busbw."""

    def row(match):
        figures = write(*map(float, match.group(2, 3, 4)))
        return f"{match[1]} {figures} {match[5]} {figures} {match[6]}"

    changed, count = ROW.subn(row, text)
    assert count == len(SIZES)
    return changed


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("op", ["all_gather", "reduce_scatter"])
def test_an_algbw_that_is_the_busbw_is_understood(op, ranks, tmp_path):
    text = with_figures(nccl_output(op, ranks, old=True), lambda time, _, bus: f"{time} {bus:.2f} {bus:.2f}")
    check(*read(tmp_path, text).curves, op, (ranks, 1))


@pytest.mark.parametrize("scale", [1e-3, 0.2])
def test_times_in_milliseconds_or_of_the_cpu_are_refused(scale, tmp_path):
    text = with_figures(nccl_output("all_reduce"), lambda time, alg, bus: f"{time * scale:.3f} {alg} {bus}")
    with pytest.raises(CommtraceError, match="do not give its algbw"):
        read(tmp_path, text)


@pytest.mark.parametrize("prefix", ["", "[0] ", "[1,0]<stdout>:"])
@pytest.mark.parametrize("op", ["all_reduce", "broadcast"])
def test_messages_inside_every_row_are_skipped(op, prefix, tmp_path):
    message = "3f2a:77:78 [0] NCCL INFO 4096 Bytes -> Algo 1 proto 2 time 25.874907\n"
    text = ROW.sub(lambda row: row[0].replace(row[1], row[1] + message * 2), nccl_output(op, 16, 2))
    check(*read(tmp_path, re.sub("(?m)^", prefix, text)).curves, op, (16, 2))


@pytest.mark.parametrize("op", ["all_gather", "all_to_all"])
def test_columns_of_single_iterations_and_timestamps_are_skipped(op, tmp_path):
    extra = "  11.25  19.50  18.75   3.10"
    text = re.sub(
        r"(?m)^( +\d+ .*?\.\d\d 0)( .*)$", rf"\1{extra}\2{extra} 2026-03-01 10:00:00", nccl_output(op)
    )
    assert text.count(extra) == 2 * len(SIZES)
    check(*read(tmp_path, text).curves, op, (8, 1))


def test_one_process_needs_no_list_of_ranks(tmp_path):
    def without_list(*shape):
        return re.sub(r"#  Rank.*\n", "", nccl_output("all_reduce", *shape)).replace("nGpus 1", "nGpus 8")

    check(*read(tmp_path, without_list(8, 1)).curves, "all_reduce", (8, 1))
    with pytest.raises(CommtraceError, match="`Rank` lines missing"):
        read(tmp_path, without_list(16, 2))


def nccl_json(op, name):
    def figures(size):
        time = ring_ns(op, 4, size)
        return {
            "time": time / 1e3,
            "alg_bw": size / time,
            "bus_bw": size / time * share(op, 4),
            "nwrong": None,
        }

    devices = [{"rank": rank, "group": 0, "hostname": f"node-{rank // 2}"} for rank in range(4)]
    results = [{"size": size, "out_of_place": figures(size), "experiment_name": name} for size in SIZES]
    return {"nccl_version": 22902, "config": {"minimum_bytes": 1024, "devices": devices}, "results": results}


@pytest.mark.parametrize("op", OPS)
def test_json_is_read(op, tmp_path):
    name = "SendRecv" if op == "send" else op.title().replace("_", "")
    check(*read(tmp_path, json.dumps(nccl_json(op, name))).curves, op, (4, 2))


def test_spoiled_json_is_refused(tmp_path):
    whole = json.dumps(nccl_json("all_reduce", "AllReduce"))
    with pytest.raises(CommtraceError, match="cut off"):
        read(tmp_path, whole[:-40])
    with pytest.raises(CommtraceError, match=r"not JSON as nccl-tests writes it.*'time'"):
        read(tmp_path, whole.replace('"time"', '"cpu_time"'))
