"""A small transformer with tensor and sequence parallelism, on CPU. It knows nothing of commtrace.

torchrun --nproc-per-node 2 -m commtrace run -o runs/mine train.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

WORDS, WIDTH, HEAD_WIDTH, LENGTH, BATCH, STEPS = 256, 128, 16, 64, 8, 5


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (-1, 3, HEAD_WIDTH)).permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH)
        self.attention = Attention()
        self.mlp_norm = nn.RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        hidden = self.up(self.mlp_norm(x))
        return x + self.down(functional.silu(hidden))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        x = self.embedding(words)
        x = self.layers(x)
        return self.head(x)


def shard(model: nn.Module, mesh: DeviceMesh) -> None:
    by_position = Shard(1)
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=by_position),
        "layers.*.*_norm": SequenceParallel(),
        "layers.*.attention": PrepareModuleInput(
            input_layouts=by_position, desired_input_layouts=Replicate()
        ),
        "layers.*.attention.qkv": ColwiseParallel(),
        "layers.*.attention.out": RowwiseParallel(output_layouts=by_position),
        "layers.*.up": ColwiseParallel(input_layouts=by_position),
        "layers.*.down": RowwiseParallel(output_layouts=by_position),
        "head": ColwiseParallel(input_layouts=by_position, output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Transformer()
    shard(model, init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(STEPS):
        # Each word is followed by the next in the vocabulary.
        words = (torch.randint(WORDS, (BATCH, 1)) + torch.arange(LENGTH + 1)) % WORDS
        loss = functional.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
