"""World size 4. Expert parallel with uneven and zero all_to_all_single splits (CPU/Gloo).

One expert per rank. Expert 3 gets no tokens at all in step 1; rank r never routes to expert r+1.
"""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn as nn

DIM, STEPS = 32, 3


class MoE(nn.Module):
    def __init__(self, world, rank):
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(DIM, world, bias=False)
        torch.manual_seed(1 + rank)
        self.expert = nn.Sequential(nn.Linear(DIM, 64), nn.GELU(), nn.Linear(64, DIM))

    def forward(self, x, banned):
        scores = self.router(x).masked_fill(banned, float("-inf")).softmax(-1)
        gate, choice = scores.max(-1)
        order = choice.argsort(stable=True)
        send = torch.bincount(choice, minlength=len(banned))
        recv = torch.empty_like(send)
        dist.all_to_all_single(recv, send)
        send, recv = send.tolist(), recv.tolist()
        tokens = funcol.all_to_all_single_autograd(x[order], recv, send, dist.group.WORLD)
        tokens = funcol.all_to_all_single_autograd(self.expert(tokens), send, recv, dist.group.WORLD)
        return x + tokens[order.argsort()] * gate[:, None]


def main():
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    model = MoE(world, rank)
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        g = torch.Generator().manual_seed(100 * step + rank)
        x = torch.randn(16 + 4 * rank, DIM, generator=g, requires_grad=True)
        banned = torch.zeros(world, dtype=torch.bool)
        banned[(rank + 1) % world] = True
        banned[3] |= step == 1
        loss = model(x, banned).square().mean()
        loss.backward()
        dist.all_reduce(model.router.weight.grad)
        opt.step()
        opt.zero_grad()
    total = loss.detach()
    dist.all_reduce(total)
    if rank == 0:
        print(f"RESULT loss={total.item() / world:.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
