"""The commands of docs/frameworks.md trace every rank, with the real launchers where they can run here."""

import os
import re
import shlex
import subprocess
import sys

import pytest

import commtrace
from tests.support.frameworks import needs
from tests.support.manual import PAGES
from tests.support.ranks import TIMEOUT, environment, free_port

# Each job makes this call on each of two ranks, whatever else its framework does.
MARK = "dist.all_reduce(torch.ones(777))"

PLAIN = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
{MARK}
"""
LIGHTNING = f"""
import os, lightning, torch, torch.distributed as dist

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        {MARK}
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=os.environ["STRATEGY"], max_steps=1, barebones=True
    )
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4, 2)))
"""
ACCELERATE = f"""
import accelerate, torch, torch.distributed as dist
accelerate.Accelerator(cpu=True)
{MARK}
"""
DEEPSPEED = f"""
import os, sys, deepspeed, torch, torch.distributed as dist
assert sys.argv[1:] == ["--local_rank=" + os.environ["LOCAL_RANK"]]
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a long C++ build
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
{MARK}
"""
# Starts its arguments twice, as a scheduler would.
TWICE = """#!/bin/sh
[ "$1" = -n ] && shift 2
export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$PORT
RANK=1 "$@" &
RANK=0 "$@" && wait $!
"""


def check(folder, beginning, job, options="", **env):
    """Runs the page's command that has this beginning. `options` follow the launcher's name."""
    page = PAGES["frameworks"].read_text(encoding="utf-8")
    line = re.search(rf"`({re.escape(beginning)}[^`]*train\.py)`", page)[1]
    (folder / "train.py").write_text(job)
    programs = folder / "bin"
    programs.mkdir()
    own = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m commtrace "$@"\n'
    for name, script in {"srun": TWICE, "mpirun": TWICE, "commtrace": own}.items():
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)
    path = os.pathsep.join([str(programs), os.path.dirname(sys.executable), os.environ["PATH"]])
    result = subprocess.run(
        re.sub("accelerate launch|deepspeed", rf"\g<0> {options}", line),
        shell=True,
        cwd=folder,
        env=environment(PATH=path, PORT=str(free_port()), **env),
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stderr.count("commtrace: ") == 1, result.stderr
    run = commtrace.load(folder / "runs/a")
    assert run.notes == ()
    assert run.collectives.filter(in_numel=777)["rank"].to_list() == [0, 1]
    assert run.collectives["match_id"].n_unique() * 2 == run.collectives.height
    assert len(list((folder / "runs/a").iterdir())) == 2


@needs("lightning")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning(tmp_path, strategy):
    check(tmp_path, "commtrace run -o runs/a", LIGHTNING, STRATEGY=strategy)


@needs("accelerate")
def test_accelerate(tmp_path):
    options = f"--multi_gpu --num_processes 2 --main_process_port {free_port()}"
    check(tmp_path, "commtrace exec -o runs/a -- accelerate", ACCELERATE, options, HF_HUB_OFFLINE="1")


@needs("deepspeed")
@pytest.mark.parametrize("beginning", ["commtrace exec -o runs/a -- deepspeed", "deepspeed --module"])
def test_deepspeed(tmp_path, beginning):
    options = f"--num_accelerators 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    check(tmp_path, beginning, DEEPSPEED, options, DS_ACCELERATOR="cpu")


@pytest.mark.parametrize("beginning", ["commtrace exec -o runs/a -- srun", "mpirun"])
def test_a_scheduler_inside_or_outside_of_exec(tmp_path, beginning):
    check(tmp_path, beginning, PLAIN)
