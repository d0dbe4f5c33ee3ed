"""Fits a small network with Hugging Face's Accelerate, and exchanges only every eighth step.

aiops run --trainers 2 examples/hf_accelerate.py
torchrun --nproc-per-node 2 examples/hf_accelerate.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import aiops
from aiops.torch.accelerate import Accelerator  # In place of Accelerate's own.

# Without a mode, Accelerate's own DDP averages the gradients, through the servers.
accelerator = Accelerator(mode=aiops.DiLoCo(every=8, outer=aiops.SGD(lr=1)))

torch.manual_seed(0)
inputs = torch.randn(1024, 8)
targets = inputs[:, :1] * inputs[:, 1:2]
loader = DataLoader(TensorDataset(inputs, targets), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for _ in range(5):
    for x, y in loader:
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

accelerator.wait_for_everyone()  # Now all trainers have one model.
accelerator.save_model(model, "out/final")
loss = nn.functional.mse_loss(model(inputs.to(accelerator.device)).cpu(), targets)
accelerator.print(f"final loss {loss:.3f}")
accelerator.end_training()
