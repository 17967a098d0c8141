"""Four steps of Megatron Core's tensor- and sequence-parallel MLP, on two CPU ranks."""

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear


class Block(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        options = {"config": config, "init_method": torch.nn.init.xavier_normal_, "bias": False}
        self.fc1 = ColumnParallelLinear(64, 256, **options)
        self.fc2 = RowParallelLinear(256, 64, input_is_parallel=True, skip_bias_add=False, **options)

    def forward(self, x):
        hidden, _ = self.fc1(x)
        output, _ = self.fc2(hidden.relu())
        return x + output


# Megatron puts its buffers on the current GPU.
torch.cuda.current_device = lambda: "cpu"
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
config = ModelParallelConfig(
    tensor_model_parallel_size=2, sequence_parallel=True, use_cpu_initialization=True
)
model = torch.nn.Sequential(Block(config), Block(config))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(4):
    model(torch.randn(16, 2, 64, requires_grad=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
