import json

import pytest

import commtrace
from commtrace.analysis.network.sources import load_network
from tests.findings.support import as_json, cli
from tests.network.support import ring, ring_ns, save
from tests.support.ranks import command, launch

# No weight is allocated: the matrix alone would take 69 GB.
PLAN = """\
import os, torch, torch.distributed as dist, commtrace
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

names = "RANK LOCAL_RANK GROUP_RANK LOCAL_WORLD_SIZE"
assert [os.environ[name] for name in names.split()] == ["21", "5", "2", "8"]
dist.init_process_group("nccl")
mesh = init_device_mesh("cpu", (128, 8), mesh_dim_names=("dp", "tp"))
dp, tp = mesh["dp"], mesh["tp"]
fake = FakeTensorMode()

def step(device):
    gradient = DTensor.from_local(torch.empty(1 << 17, 1 << 17, device=device), tp, [Partial()])
    for _ in range(2):
        gradient.redistribute(placements=[Replicate()]).to_local().sum()
    dist.all_reduce(torch.empty(1 << 28, device=device), group=dp.get_group())
    commtrace.step()

step("meta")
step("meta")
with fake:
    step("cpu")

from torch.distributed._functional_collectives import all_reduce
from torch.fx.experimental.proxy_tensor import make_fx
def summed(x):
    return all_reduce(x, "sum", tp.get_group()) + 1
make_fx(summed, tracing_mode="fake")(torch.ones(3))
torch.compile(summed, backend="aot_eager", fullgraph=True)(torch.ones(5))
"""
SHORT_BENCH = """\
import sys
from commtrace.bench import network
from commtrace.cli import main
network._SIZES, network._MOST_ROUNDS, network._MOST_REPEATS = (1024, 16384), 2, 2
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    (folder / "job.py").write_text(PLAN)
    words = "-m commtrace run --fake-world-size 1024 --fake-rank 21 --ranks-per-host 8 -o run job.py"
    result = command(*words.split(), cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "run"


@pytest.fixture
def network(tmp_path):
    curves = [*ring(["all_reduce"], [(8, 1)]), *ring(["all_reduce"], [(2, 2), (4, 4)], bytes_per_ns=10)]
    return save(tmp_path / "network.json", curves)


TP_NS, DP_NS = 2 * ring_ns("all_reduce", 8, 1 << 36), ring_ns("all_reduce", 128, 1 << 30, bytes_per_ns=10)


def test_calls_without_memory_are_recorded_but_not_while_compiling(plan):
    calls = commtrace.load(plan).collectives
    assert calls["in_bytes"].to_list() == [1 << 36, 1 << 36, 1 << 30] * 3 + [20]
    assert set(calls["rank"]) == {21} and calls["redistribution_id"].count() == 6


def test_a_fake_world_gives_a_steps_communication(plan, network, capsys):
    report = as_json(capsys, "predict", plan, "--network", network)
    assert (report["recorded_step_ns"], report["predicted_step_ns"]) == (None, None)
    assert report["transfer_ns"] == pytest.approx(TP_NS + DP_NS, rel=1e-3)
    splits = report["network"]
    by_dimension = {row["mesh_dim"]: row["transfer_ns"] for row in splits["by_mesh_dim"]}
    assert by_dimension == pytest.approx({"tp": TP_NS, "dp": DP_NS}, rel=1e-3)
    assert [(row["src"], row["calls"], row["basis"]) for row in splits["by_redistribution"]] == [
        ("[P]", 2, "formula")
    ]
    assert "Computation and overlap are unknown" in cli(capsys, "predict", plan, "--network", network)[1]
    changed = as_json(
        capsys, "predict", plan, "--network", network, "--without", "job.py:17", "--bandwidth", 2
    )
    assert changed["transfer_ns"] == pytest.approx(TP_NS / 2, rel=1e-3)


def test_findings_in_a_fake_world_get_a_time(plan, network, capsys):
    findings = as_json(capsys, "report", plan, "--network", network)["findings"]
    assert findings[0]["time_saved_ns"] == pytest.approx(findings[0]["calls_saved"] * TP_NS / 2, rel=1e-3)
    assert findings[0]["calls_saved"] == 3


def test_diff_says_which_layout_communicates_for_less(plan, network, tmp_path, capsys):
    job = "import torch, torch.distributed as dist, commtrace\ndist.init_process_group()\nfor _ in 'abc':\n"
    (tmp_path / "job.py").write_text(
        f"{job}  dist.all_reduce(torch.empty(1 << 34, device='meta')); commtrace.step()"
    )
    words = "-m commtrace run --fake-world-size 64 --ranks-per-host 1 -o run job.py"
    assert command(*words.split(), cwd=tmp_path).returncode == 0
    comparison = as_json(capsys, "diff", plan, tmp_path / "run", "--network", network)
    expected = [TP_NS + DP_NS, ring_ns("all_reduce", 64, 1 << 36, bytes_per_ns=10)]
    assert [comparison[side]["transfer_ns"] for side in "ab"] == pytest.approx(expected, rel=1e-3)
    assert comparison["regressions"] == ["transfer_ns"]
    printed = cli(capsys, "diff", plan, tmp_path / "run", "--network", network)[1]
    assert "A communicates for less" in " ".join(printed.split())


def test_bench_saves_a_network_that_can_be_read(tmp_path):
    launch(2, "-c", SHORT_BENCH, "bench", "--device=cpu", "--save-network", tmp_path / "n.json")
    assert json.loads((tmp_path / "n.json").read_text())["backend"] == "gloo"
    curves = load_network(str(tmp_path / "n.json")).curves
    assert len(curves) == 6 and {(each.shape, *each.bytes) for each in curves} == {((2, 1), 1024, 16384)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("predict . --network h10", "neither a file, a folder nor a preset: a100, h100"),
        ("report . --link 1Gbit", "needs --network"),
        ("diff . . --network h100 --link 400", "not a rate"),
        ("bench --save-network n.json --sizes 1MiB", "leave out --sizes"),
        ("bench --nproc-per-node 2 --save-network absent/n.json", "its folder does not exist"),
        ("run --fake-rank 1 -m json", "add --fake-world-size"),
        ("run --fake-world-size 4 --fake-rank 4 -m json", "from 0 to 3"),
        ("run --fake-world-size 4 --ranks-per-host 0 -m json", "at least 1"),
    ],
)
def test_options_that_make_no_sense_are_refused(words, message, capsys):
    status, output = cli(capsys, *words.split())
    assert status == 2 and message in output
