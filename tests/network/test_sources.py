import json
import re

import pytest

from commtrace.analysis.network.sources import load_network, parse_rate
from commtrace.errors import CommtraceError
from tests.network.support import SIZES, nccl_output, ring, ring_ns, save

OPS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send"]


def read(tmp_path, text, name="out.log"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_network(str(tmp_path / name))


def check(curve, op, shape, sizes=SIZES):
    assert (curve.op, curve.shape, list(curve.bytes)) == (op, shape, sizes)
    assert list(curve.time_ns) == pytest.approx([ring_ns(op, shape[0], size) for size in sizes], abs=5)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("shape", [(2, 1), (16, 2)])
@pytest.mark.parametrize("op", OPS)
def test_the_figures_show_the_operation(op, shape, old, tmp_path):
    (curve,) = read(tmp_path, nccl_output(op, *shape, old=old)).curves
    check(curve, op, shape)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: re.sub("(?m)^", "[1,0]<stdout>:", text),
        lambda text: re.sub("(?m)^", " 0: ", text),
        lambda text: re.sub("(?m)^", "2026-03-01T10:00:00.123Z ", text),
        lambda text: text.replace(" -1 ", " -1 node-0:77:78 [0] NCCL INFO Connected all rings\n "),
        lambda text: f"Warning: Permanently added 'node-1'\n{text}mpirun has exited\n",
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: re.sub(" +", "\t", text).encode() + b"\xff\xfe\0",
    ],
)
def test_what_launchers_and_editors_add_is_ignored(spoil, tmp_path):
    (curve,) = read(tmp_path, spoil(nccl_output("all_reduce", 16, 2))).curves
    check(curve, "all_reduce", (16, 2))


def test_a_file_cut_anywhere_gives_its_whole_rows_or_a_refusal(tmp_path):
    text, read_in_part = nccl_output("all_gather", program="all_gather_perf_mpi"), set()
    for end in range(0, len(text), 7):
        try:
            (curve,) = read(tmp_path, text[:end]).curves
        except CommtraceError:
            assert not read_in_part
            continue
        check(curve, "all_gather", (8, 1), SIZES[: len(curve.bytes)])
        read_in_part.add(len(curve.bytes))
    assert len(read_in_part) == len(SIZES)


def test_a_folder_is_one_network_and_says_what_it_left_out(tmp_path):
    (tmp_path / "two hosts").mkdir()
    (tmp_path / "two hosts/sweep.txt").write_text(
        nccl_output("all_reduce", 16, 2) + nccl_output("send", 2, 2)
    )
    (tmp_path / "single.txt").write_text(nccl_output("broadcast", 1))
    (tmp_path / "run.sh").write_text("mpirun all_gather_perf\n")
    save(tmp_path / "inside.json", ring(["all_gather"], [(8, 1)]))
    network = load_network(str(tmp_path))
    expected = [("all_gather", (8, 1)), ("send", (2, 2)), ("all_reduce", (16, 2))]
    for curve, kind in zip(network.curves, expected, strict=True):
        check(curve, *kind)
    assert len(network.notes) == 1 and "single.txt: table 1 ran on one rank" in network.notes[0]


def test_a_name_settles_what_the_figures_cannot(tmp_path):
    text = nccl_output("all_to_all", checked=False)
    with pytest.raises(CommtraceError, match="could be all_gather or all_to_all"):
        read(tmp_path, text)
    for named in (read(tmp_path, text, "alltoall_8.txt"), read(tmp_path, f"$ ./alltoall_perf -g 8\n{text}")):
        check(named.curves[0], "all_to_all", (8, 1))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no network"),
        (nccl_output("all_reduce").partition("#  Rank  3")[2], "lacks some or all of the `Rank"),
        (re.sub(r"#  Rank  [4-7].*\n", "", nccl_output("all_reduce")), "fits no operation on its 4 ranks"),
        (nccl_output("all_gather", program="hypercube_perf"), "is of hypercube_perf"),
        (nccl_output("all_reduce").partition("#wrong")[0] + "\nTest NCCL failure", "did the test fail"),
        ('{"format": "commtrace network", "version": 1, "cur', "cut off"),
        ('{"format": "commtrace network", "version": 2}', "a later commtrace"),
    ],
)
def test_other_files_are_refused(text, message, tmp_path):
    with pytest.raises(CommtraceError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "change",
    [
        {"op": []},
        {"ranks": 1},
        {"hosts": 9},
        {"hosts": "1"},
        {"bytes": [1]},
        {"time_ns": [float("nan")] * 10},
    ],
)
def test_a_spoiled_curve_is_named(change, tmp_path):
    document = json.loads(save(tmp_path / "n.json", ring(["all_reduce"], [(2, 1), (8, 1)])).read_text())
    document["curves"][1] |= change
    with pytest.raises(CommtraceError, match="curve 2 needs"):
        read(tmp_path, json.dumps(document))


def test_rates_are_in_bits_or_bytes():
    assert set(map(parse_rate, ["400Gbit", "400gbit/s", "400 Gb/s", "400Gbps", "400gbps", "50GB/s"])) == {
        50e9
    }
    for text in ("400", "400G", "50gb/s", "0Gbit", "-1Gbit", "fast"):
        with pytest.raises(CommtraceError, match="--link"):
            parse_rate(text)
