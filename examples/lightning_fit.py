"""Fits ratings with Lightning, from an embedding table on the servers.

aiops run --trainers 2 examples/lightning_fit.py
torchrun --nproc-per-node 2 examples/lightning_fit.py
"""

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import aiops.torch
from aiops.torch.lightning import Strategy


class Ratings(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.users = aiops.torch.Embedding("users", 8, aiops.Adagrad(lr=0.2))
        self.head = nn.Linear(8, 1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        users, ratings = batch
        loss = nn.functional.mse_loss(self.head(self.users(users)).flatten(), ratings)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


torch.manual_seed(0)
users = torch.randint(50, (1024,))
loader = DataLoader(TensorDataset(users * 10**12, users % 5 - 2.0), batch_size=16, shuffle=True)

# With Strategy(mode=aiops.Sync()), the optimizer runs on the servers, and there is no DDP.
trainer = lightning.Trainer(strategy=Strategy(), max_epochs=3, default_root_dir="out")
trainer.fit(Ratings(), loader)
if trainer.is_global_zero:
    print(f"final loss {trainer.callback_metrics['loss']:.3f}")
