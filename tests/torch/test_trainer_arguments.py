"""The Trainer leaves the script's arguments as they were."""

import subprocess
import sys

import pytest

from aiops.spawn import child_environment

SCRIPT = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import aiops
from aiops.torch.huggingface import Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))
data = [
    {"input_ids": text, "labels": text.masked_fill(torch.arange(16) < index, -100)}
    for index, text in enumerate(torch.randint(32, (12, 16)))
]
arguments = TrainingArguments("out", learning_rate=0, max_steps=1, per_device_eval_batch_size=2)
trainer = Trainer(model, arguments, train_dataset=data, mode=aiops.DiLoCo())
before = trainer.evaluate(data)["eval_loss"]
trainer.train()
assert trainer.evaluate(data)["eval_loss"] == before
assert arguments.average_tokens_across_devices
"""


@pytest.mark.frameworks
@pytest.mark.timeout(200)
def test_the_same_weights_have_the_same_loss_before_and_after_training(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "aiops", "run", "--trainers", "2", "script.py"]
    subprocess.run(command, cwd=tmp_path, env=child_environment(), check=True, timeout=180)
