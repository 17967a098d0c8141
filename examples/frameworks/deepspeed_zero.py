"""Five steps of DeepSpeed ZeRO on its CPU accelerator. Set DS_ACCELERATOR=cpu, and STAGE to 1, 2 or 3."""

import os
import sys

import deepspeed
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(128, 128) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x.square().mean()


# Skips a long C++ build, so that all calls go through Gloo.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
zero = {
    "stage": int(os.environ.get("STAGE", 3)),
    "reduce_bucket_size": 40000,
    "stage3_param_persistence_threshold": 200,
    "stage3_prefetch_bucket_size": 20000,
    "stage3_max_reuse_distance": 0,
    "sub_group_size": 30000,
}
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "gradient_clipping": 1.0}
model = Net()
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for _ in range(5):
    loss = engine(torch.randn(4, 128))
    engine.backward(loss)
    engine.step()
