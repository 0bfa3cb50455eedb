"""One step of Hugging Face's Trainer, on a data set of `datasets`."""

import os
import tempfile
import time

import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
tokens = [[number % 16] * 8 for number in range(64)]
data = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=1, use_cpu=True, save_strategy="no", disable_tqdm=True)
    Trainer(model, arguments, train_dataset=data).train()
assert arguments.world_size == int(os.environ["WORLD_SIZE"])
torch.distributed.barrier()
if "TYPED_AT" in os.environ and arguments.process_index == 0:
    print("seconds", time.time() - float(os.environ["TYPED_AT"]))
torch.distributed.destroy_process_group()
