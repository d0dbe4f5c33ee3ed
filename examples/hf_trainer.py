"""Trains a small language model with Hugging Face's Trainer.

aiops run --trainers 2 examples/hf_trainer.py
torchrun --nproc-per-node 2 examples/hf_trainer.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import aiops
from aiops.torch.huggingface import Trainer, TrainingArguments  # In place of transformers' own.

torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
texts = (torch.randint(32, (512, 1)) + torch.arange(16)) % 32  # The model learns to count.
data = [{"input_ids": text, "labels": text} for text in texts]  # All of it, on every trainer.

arguments = TrainingArguments("out", learning_rate=0.01, num_train_epochs=2, disable_tqdm=True)
# Without a mode, Trainer's own DDP averages the gradients, through the servers.
trainer = Trainer(model, arguments, train_dataset=data, mode=aiops.Sync())
trainer.train()
trainer.save_model("out/final")
loss = trainer.evaluate(data)["eval_loss"]
if trainer.is_world_process_zero():
    print(f"final loss {loss:.3f}")
