"""Two steps of torchtitan 0.4.0's Llama 3 on fake tensors, which take no memory and need no GPU or data.

Run it in a fake world, as docs/network.md shows.
"""

import argparse
import os
import tempfile
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torchtitan.tools import utils

# torchtitan asks for an accelerator as its modules load.
utils.device_type, utils.device_module = "cpu", mock.MagicMock()
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan import training_engine  # noqa: E402
from torchtitan.components.data.types import TokenizedTrainingMicrobatch  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.models.llama3 import Llama3Model, build_model_config  # noqa: E402
from torchtitan_recipes.models.llama3 import llama3_70b  # noqa: E402

SEQUENCE = 8192

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="70B", help="8B, 70B or 405B")
parser.add_argument("--layers", type=int, help="keep only this many, for a quicker run")
parser.add_argument("--tp", type=int, default=8)
parser.add_argument("--replicas", type=int, default=1, help="FSDP shards over the ranks that are left")
parser.add_argument("--sequences", type=int, default=1024, help="in a step, on all ranks together")
options = parser.parse_args()

torch.compiler.set_stance("force_eager")  # compiled kernels would need real memory
config = llama3_70b(SEQUENCE)
config.parallelism = ParallelismConfig(
    tensor_parallel_degree=options.tp, data_parallel_replicate_degree=options.replicas
)
config.model = build_model_config(options.model, seq_len=SEQUENCE, parallelism=config.parallelism)
config.model.layers = config.model.layers[: options.layers]
config.activation_remat = None  # its placeholders need real storage
sequences = options.sequences * options.tp // int(os.environ["WORLD_SIZE"])
config.training.num_tokens_per_microbatch_per_dp_rank = tokens = sequences * SEQUENCE
config.training.disable_cuda_graphs = True
training_engine.build_device_memory_monitor = mock.MagicMock()
# The initialisers read the values that they draw, and fake tensors have none.
Llama3Model.init_weights = mock.MagicMock()

with tempfile.TemporaryDirectory() as folder:
    engine = training_engine.TrainingEngine(
        config, model_config=config.model, max_num_documents=sequences, output_dir=folder
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine.initialize(hf_assets_path=folder)
        for _ in range(2):
            words, count = torch.zeros(tokens, dtype=torch.int64), torch.tensor([tokens])
            batch = TokenizedTrainingMicrobatch(
                input=words,
                labels=words.clone(),
                positions=torch.arange(tokens) % SEQUENCE,
                padding_mask=words.bool(),
                loss_token_counts=count,
                routing_token_counts=count,
            )
            engine.forward_backward(
                microbatch_groups=[[batch]],
                global_loss_token_counts=tokens,
                global_routing_token_counts=count,
            )
            engine.optim_step()
