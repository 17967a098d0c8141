"""A recipe for torchtitan 0.4.0: six steps of its own debug Llama, with FSDP times tensor parallelism."""

from torchtitan.config.parallelism import ParallelismConfig
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def config():
    recipe = llama3_debugmodel(seq_len=64, parallelism=ParallelismConfig(tensor_parallel_degree=2))
    recipe.training.steps = 6
    return recipe
