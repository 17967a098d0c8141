"""Traces a small Llama from `transformers`, sharded by the model's own tensor-parallel plan.

Nothing is downloaded, and it runs on CPU:

    pip install '.[examples]'
    torchrun --standalone --nproc-per-node 2 examples/hugging_face.py runs/llama
    commtrace report runs/llama
"""

import argparse
import tempfile

import polars as pl
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

import commtrace

CONFIG = LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
)
STEPS = 2


def sharded_model():
    """transformers applies its plan while it loads a checkpoint, so each rank first writes the same one."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as checkpoint:
        LlamaForCausalLM(CONFIG).save_pretrained(checkpoint)
        dist.init_process_group("gloo")
        parallelism = DistributedConfig(tp_size=dist.get_world_size())
        return LlamaForCausalLM.from_pretrained(checkpoint, distributed_config=parallelism).train()


def explain(run):
    placements = run.redistributions.select("src", "dst", redistribution_id="id")
    calls = run.collectives.join(placements, on="redistribution_id", how="left", maintain_order="left")
    columns = ["phase", "module", "op", "cause", "src", "dst"]
    with pl.Config(tbl_rows=-1, tbl_width_chars=120, fmt_str_lengths=40, tbl_hide_column_data_types=True):
        print(calls.group_by(columns, maintain_order=True).len("calls"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", help="where the journals go")
    with commtrace.trace(parser.parse_args().folder) as tracer:
        model = sharded_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(STEPS):
            tokens = torch.randint(CONFIG.vocab_size, (2, 16))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    if dist.get_rank() == 0:
        explain(tracer.run)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
