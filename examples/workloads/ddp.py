"""World size 2. Classic DDP with several buckets (CPU/Gloo). LATE_RANK=1 makes that rank a straggler."""

import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _model import LM, STEPS, batch
from torch.nn.parallel import DistributedDataParallel


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = DistributedDataParallel(LM(), bucket_cap_mb=0.025)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(STEPS):
        x, y = batch(step, rank)
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        if step == 2 and os.environ.get("LATE_RANK") == str(rank):
            time.sleep(0.3)
        loss.backward()
        opt.step()
        opt.zero_grad()
    if rank == 0:
        print(f"RESULT loss={loss.item():.9f}")
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
