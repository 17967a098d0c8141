"""World size 2. Tensor + sequence parallel transformer with loss_parallel (CPU/Gloo)."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _model import LM, STEPS, apply_tp, batch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import loss_parallel


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    model = apply_tp(LM(), mesh, shard_logits=True)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(STEPS):
        x, y = batch(step)
        logits = model(x)
        with loss_parallel():
            loss = F.cross_entropy(logits.flatten(0, 1), y.flatten())
            loss.backward()
        opt.step()
        opt.zero_grad()
    final = loss.full_tensor().item()
    if dist.get_rank() == 0:
        print(f"RESULT loss={final:.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
