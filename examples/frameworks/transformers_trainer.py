"""Six steps of transformers' Trainer on a small random Llama, with logging, evaluation and a checkpoint."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(0, 256, (128, 32))]
arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=6,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=2,
    save_steps=6,
    eval_strategy="steps",
    eval_steps=3,
    report_to=[],
)
Trainer(model=model, args=arguments, train_dataset=data, eval_dataset=data[:32]).train()
