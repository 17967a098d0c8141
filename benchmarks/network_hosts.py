"""Fits on 4 shaped hosts, and predicts real jobs on 2 to 8: python benchmarks/network_hosts.py FOLDER

Each job is recorded on fast links, predicted on the saved network, and then really run on links like
those. Computation is sleep, so that many ranks keep steady times on few cores. It needs root.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HOSTS = str(Path(__file__).with_name("hosts"))
FAST, SLOW = "2gbit", "200mbit"
STYLES, COUNTS, STEPS = ("ddp", "fsdp", "blocking"), (2, 3, 6, 8), 5


def train(style, folder):
    """Returns the median step, by the job's own clock."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    import commtrace

    class Block(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.015)
            output = super().forward(x)
            output.register_hook(lambda _: time.sleep(0.03))
            return output

    model = torch.nn.Sequential(*(Block(600, 600) for _ in range(3)))
    if style == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    elif style == "fsdp":
        for unit in (*model, model):
            fully_shard(unit)
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.01), []
    with commtrace.trace(folder):
        for _ in range(STEPS + 1):
            start = time.perf_counter_ns()
            model(torch.ones(2, 600)).sum().backward()
            for block in model if style == "blocking" else ():
                dist.all_reduce(block.weight.grad)
            optimizer.step()
            optimizer.zero_grad()
            steps.append(time.perf_counter_ns() - start)
    return statistics.median(steps[1:])


def run_rank(folder):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    steps = {}
    for rate in (FAST, SLOW):
        subprocess.run([HOSTS, "--set", rate], check=True)
        for style in STYLES:
            dist.barrier()
            steps[f"{style}-{rate}"] = train(style, folder / f"{style}-{rate}")
    if dist.get_rank() == 0:
        (folder / "steps.json").write_text(json.dumps(steps))
    dist.destroy_process_group()


def main(folder):
    """What is in `folder` already is not measured again."""
    folder.mkdir(parents=True, exist_ok=True)
    commtrace, network = [sys.executable, "-m", "commtrace"], str(folder / "network.json")
    if not os.path.exists(network):
        start = time.monotonic()
        subprocess.run(
            [HOSTS, "--rate", SLOW, "4", *commtrace, "bench", "--save-network", network], check=True
        )
        print(f"bench took {time.monotonic() - start:.0f} s, at a load of {os.getloadavg()[0]:.0f}")
    for count in COUNTS:
        runs = folder / f"{count}-hosts"
        if not (runs / "steps.json").exists():
            subprocess.run([HOSTS, str(count), sys.executable, __file__, runs], check=True)
        steps = json.loads((runs / "steps.json").read_text())
        for style in STYLES:
            words = [*commtrace, "predict", runs / f"{style}-{FAST}", "--network", network, "--json"]
            predicted = json.loads(subprocess.check_output(words))["predicted_step_ns"]
            fast, slow = (steps[f"{style}-{rate}"] for rate in (FAST, SLOW))
            times = " | ".join(f"{each / 1e6:.0f}" for each in (fast, predicted, slow))
            print(f"| {count} | {style} | {times} | {predicted / slow - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    (run_rank if "HOSTS_NETWORK" in os.environ else main)(Path(sys.argv[1]))
