"""World size 2. torch.distributed.pipelining 1F1B, 4 microbatches (CPU/Gloo)."""

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from _model import LM, STEPS, batch
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    lm = LM()
    part = nn.Sequential(lm.emb, lm.layers[0]) if rank == 0 else nn.Sequential(lm.layers[1], lm.norm, lm.head)
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=lambda out, y: F.cross_entropy(out.flatten(0, 1), y.flatten()))
    opt = torch.optim.AdamW(part.parameters(), lr=1e-2)
    for step in range(STEPS):
        x, y = batch(step)
        losses = []
        if rank == 0:
            schedule.step(x)
        else:
            schedule.step(target=y, losses=losses)
        opt.step()
        opt.zero_grad()
    loss = torch.stack(losses).mean().detach() if losses else torch.zeros(())
    dist.broadcast(loss, src=1)
    if rank == 0:
        print(f"RESULT loss={loss.item():.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
