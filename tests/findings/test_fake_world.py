import pytest
import torch

import commtrace
from tests.findings.support import as_json, cli
from tests.support.ranks import command

SCRIPT = """\
import os, sys
assert "torch" not in sys.modules
names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE"
assert [os.environ[name] for name in names.split()] == ["0", "0", "512", "8", "64"]

import torch, torch.distributed as dist
from torch.distributed import init_process_group
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh

assert dist.is_torchelastic_launched()
init_process_group("nccl", "env://")
assert (dist.get_rank(), dist.get_world_size()) == (0, 512)
mesh = init_device_mesh("cpu", (64, 8), mesh_dim_names=("dp", "tp"))
dist.all_gather_into_tensor(torch.empty(8), torch.ones(1), mesh["tp"].get_group())
dist.monitored_barrier(dist.new_group([0, 5, 9], backend="gloo"))
for hook in (None, fp16_compress_hook):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
    if hook:
        model.register_comm_hook(None, hook)
    model(torch.ones(3)).sum().backward()
try:
    dist.recv_object_list([None], 1)
except Exception as error:
    print(error)
dist.destroy_process_group()
"""


def in_fake_world(folder, script, size, **env):
    (folder / "job.py").write_text(script)
    words = f"-m commtrace run --fake-world-size {size} -o run job.py".split()
    return command(*words, cwd=folder, **env)


def keys_of(value):
    if isinstance(value, dict):
        return {*value, *keys_of(list(value.values()))}
    return set().union(*map(keys_of, value)) if isinstance(value, list) else set()


def test_an_unchanged_script_runs_as_rank_0_of_512(tmp_path, capsys):
    result = in_fake_world(tmp_path, SCRIPT, 512, LOCAL_WORLD_SIZE="8")
    assert result.returncode == 0, result.stderr
    assert "no other rank to receive objects from" in result.stdout and "Overriding" not in result.stderr

    folder = tmp_path / "run"
    run = commtrace.load(folder)
    assert sorted(run.groups["size"]) == [3, 8, 512] and set(run.groups["backend"]) == {"fake"}
    assert run.collectives.filter(op="all_reduce", cause="ddp")["dtype"].to_list() == ["float32", "float16"]
    report = as_json(capsys, "report", folder)
    assert report["notes"][0] == "This is rank 0 of a fake world of 512."
    assert not [key for key in keys_of(report) if key.endswith("_ns")]
    assert [cli(capsys, *words)[0] for words in (["diagnose", folder], ["diff", folder, folder])] == [0, 0]


def test_no_rank_is_missed_in_a_job_that_never_communicates(tmp_path, capsys):
    assert in_fake_world(tmp_path, "import torch", 4).returncode == 0
    assert commtrace.load(tmp_path / "run").notes == ("This is rank 0 of a fake world of 4.",)
    assert cli(capsys, "diagnose", tmp_path / "run")[0] == 0


# Each stage's width is known only to the stage before it. Rank 1 has stages 1 and 3.
PIPELINE = """\
import torch, torch.distributed as dist, commtrace
from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

dist.init_process_group("gloo")
rank, widths = dist.get_rank(), [3, 5, 7, 11, 1]
parts = {n: torch.nn.Linear(*widths[n : n + 2]) for n in (rank, rank + 2)}
stages = [PipelineStage(part, n, 4, torch.device("cpu")) for n, part in parts.items()]
schedule = ScheduleInterleaved1F1B(stages, 2, loss_fn=torch.nn.functional.mse_loss)
for _ in range(2):
    schedule.step(torch.ones(4, 3)) if rank == 0 else schedule.step(target=torch.ones(4, 1))
    commtrace.step()
"""


def test_a_job_may_import_pipelining_on_any_torch(tmp_path):
    (tmp_path / "job.py").write_text("import torch.distributed.pipelining")
    result = command("-m", "commtrace", "run", "--fake-world-size", "2", "job.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(torch.__version__ < "2.12", reason="earlier stages exchange their shapes in another way")
def test_a_later_rank_of_a_pipeline_learns_its_shapes(tmp_path):
    (tmp_path / "job.py").write_text(PIPELINE)
    result = command(
        *["-m", "commtrace", "run", "--fake-world-size", "2", "--fake-rank", "1", "-o", "run", "job.py"],
        cwd=tmp_path,
    )
    assert result.returncode == 0, result.stderr
    calls = commtrace.load(tmp_path / "run").collectives.filter(step=1)
    # Two microbatches of two rows: at each border, activations go one way and gradients the other.
    expected = sorted([2 * width for width in (5, 7, 11)] * 2)
    assert (
        sorted(calls.filter(op="recv")["out_numel"])
        == sorted(calls.filter(op="send")["in_numel"])
        == expected
    )
    assert len(list((tmp_path / "run").iterdir())) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--fake-world-size=0"], "must be from 1"),
        (["--fake-world-size=4", "--nproc-per-node=2"], "one process"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, words, tmp_path, capsys):
    status, output = cli(capsys, "run", *options, "-o", tmp_path / "run", __file__)
    assert status == 2 and words in output and not (tmp_path / "run").exists()
