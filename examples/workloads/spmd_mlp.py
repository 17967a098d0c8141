"""World size 2. Tensor and sequence parallelism on plain tensors, with the spmd_types package (CPU/Gloo).

Each of two blocks makes S(0) -> R and P -> S(0), in forward and again in backward.
"""

import spmd_types as spmd
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

DIM, HIDDEN, STEPS = 64, 256, 3


class Block(torch.nn.Module):
    def __init__(self, tp):
        super().__init__()
        self.tp = tp
        self.up = torch.nn.Linear(DIM, HIDDEN // tp.size(), bias=False)
        self.down = torch.nn.Linear(HIDDEN // tp.size(), DIM, bias=False)

    def forward(self, x):
        whole = spmd.redistribute(x, self.tp, src=spmd.S(0), dst=spmd.R)
        partial = self.down(self.up(whole).relu())
        return x + spmd.reduce_scatter(partial, self.tp, src=spmd.P, dst=spmd.S(0))


def main():
    dist.init_process_group("gloo")
    tp = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",)).get_group("tp")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Sequential(Block(tp), Block(tp))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        loss = model(torch.randn(16, DIM, requires_grad=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"RESULT loss={loss.item():.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
