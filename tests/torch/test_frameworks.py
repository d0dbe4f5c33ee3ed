"""The recipes of docs/pytorch.md, on two trainers. Run with `tox -e frameworks`."""

import warnings

import pytest
import torch

from aiops.torch import ServerOptimizer
from tests.torch import models

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(300)]


def hugging_face(client, folder, resume=None):
    warnings.simplefilter("ignore")
    import transformers

    rank, halves = (0, slice(None)) if client is None else (client.rank, client.rank)
    torch.manual_seed(rank)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    config = transformers.GPT2Config(
        vocab_size=20, n_positions=8, n_embd=16, n_layer=1, n_head=2, **dropouts
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    ids = torch.randint(20, (6, 2, 4, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in ids[:, halves].reshape(-1, 8)]
    arguments = transformers.TrainingArguments(
        output_dir=folder / f"rank{rank}",
        per_device_train_batch_size=len(data) // 6,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        save_steps=3,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    if client is not None:
        optimizer = ServerOptimizer(model, optimizer, client=client)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, optimizers=(optimizer, None)
    )
    trainer.train(resume and str(folder / f"rank{rank}" / resume))
    return model.state_dict()


def test_hugging_face_trainer(on_two_trainers, trainer_processes, tmp_path):
    expected = trainer_processes[0].submit(hugging_face, None, tmp_path).result(200)
    first, second = on_two_trainers(hugging_face, tmp_path)
    models.assert_same(first, second, 0)
    models.assert_same(first, expected, 1e-5)
    resumed, _ = on_two_trainers(hugging_face, tmp_path, "checkpoint-3")
    models.assert_same(resumed, expected, 1e-5)


def lightning_fit(client, folder):
    warnings.simplefilter("ignore")
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = models.build("transformer", client.rank)

        def training_step(self, batch, _):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return ServerOptimizer(self, models.local_optimizer(self, ""), client=client)

    module = Module()
    data = [models.batch("transformer", step, client.rank) for step in range(models.STEPS)]
    lightning.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=1,
        gradient_clip_val=0.5,
        default_root_dir=folder / f"rank{client.rank}",
        logger=False,
        enable_progress_bar=False,
    ).fit(module, torch.utils.data.DataLoader(data, batch_size=None))
    return module.model.state_dict()


def test_lightning(on_two_trainers, tmp_path):
    def clip(model):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    for state in on_two_trainers(lightning_fit, tmp_path):
        models.assert_same(state, models.reference("transformer", before_step=clip))
