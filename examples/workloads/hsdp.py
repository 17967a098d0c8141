"""World size 4. Hybrid sharding with fully_shard (CPU/Gloo).

Two replicas of two shards, with bf16 gathers and fp32 reductions.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from _model import LM, STEPS, batch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model = LM()
    for unit in (*model.layers, model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(STEPS):
        x, y = batch(step, rank)
        loss = F.cross_entropy(model(x).float().flatten(0, 1), y.flatten())
        loss.backward()
        opt.step()
        opt.zero_grad()
    if rank == 0:
        print(f"RESULT loss={loss.item():.9f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
