"""What each trainer of test_frameworks.py runs: many small trainings in one launch.

python -m tests.torch.framework_runs FOLDER [PATTERN]
"""

import copy
import dataclasses
import functools
import itertools
import os
import re
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import aiops.torch
from aiops.torch import huggingface
from aiops.torch.accelerate import Accelerator
from aiops.torch.lightning import Strategy

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
SAMPLES, WIDTH = 32, 8
ADAGRAD = {"lr": 0.1, "initial_accumulator_value": 0.1}
MODES = {
    "sync": aiops.Sync(),
    "async": aiops.Async(),
    "diloco": aiops.DiLoCo(every=3),
    "averaging": aiops.DiLoCo(every=5, outer=aiops.SGD(lr=1)),
    "geo": aiops.Geo(every=100),  # It exchanges only when told to, so timing plays no part.
    "busy geo": aiops.Geo(every=3),
}


def dataset(equal_counts=False):
    ids = torch.randint(20, (SAMPLES, 8), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    for at in () if equal_counts else range(SAMPLES):
        labels[at, 2 + at * at % 7 :] = -100
    return [{"input_ids": ids[at], "labels": labels[at], "user": at} for at in range(SAMPLES)]


class Model(transformers.GPT2LMHeadModel):
    def __init__(self, seed, users=None):
        torch.manual_seed(seed)
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        super().__init__(transformers.GPT2Config(**sizes, **dropouts, tie_word_embeddings=False))
        self.loss_type, self.users, self.seen = "ForCausalLM", users, []

    def forward(self, input_ids, labels, user, **kwargs):
        if self.training:
            self.seen += user.tolist()
        with torch.autocast("cpu", enabled=False):  # So that all precisions have one reference.
            inputs = self.transformer.wte(input_ids)
            if self.users is not None:
                inputs = inputs + self.users(user % 6)[:, None]
            return super().forward(inputs_embeds=inputs, labels=labels, **kwargs)


@dataclasses.dataclass
class Case:
    way: str  # "gloo", "plain" (the framework's own classes), "ddp", or one of MODES.
    tables: bool = False
    large: bool = False
    resume: bool = False
    same_job: bool = False
    own_optimizer: bool = False
    precision: str = ""
    framework: str = ""

    @property
    def is_plain(self):
        return self.way in ("gloo", "plain")

    @property
    def name(self):
        flags = [field.name for field in dataclasses.fields(self) if vars(self)[field.name] is True]
        return " ".join(filter(None, [self.framework, self.way, *flags, self.precision]))

    @property
    def folder(self):
        return FOLDER / self.name

    @property
    def unbroken(self):
        return dataclasses.replace(self, resume=False, same_job=False)

    def optimizer(self, model):
        if self.tables:
            return torch.optim.Adagrad(model.parameters(), **ADAGRAD)
        return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def wrapped(self, model, optimizer, client):
        if self.own_optimizer:
            return aiops.torch.ServerOptimizer(model, optimizer, client=client)
        return optimizer

    def scheduler(self, optimizer):
        """A table's rate does not follow it."""
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0 if self.tables else 0.9)

    def options(self, client):
        return {"client": client} if self.way in MODES and not self.own_optimizer else {}


def arguments(kind, folder, **changes):
    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,
        "save_steps": 5,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(str(folder), **options | changes)


def with_trainer(case, model, client):
    module = transformers if case.is_plain else huggingface
    changes = {"use_cpu": True} if case.is_plain else {}
    optimizers = None, None
    if case.tables or case.own_optimizer:
        optimizer = case.wrapped(model, case.optimizer(model), client)
        optimizers = optimizer, case.scheduler(optimizer)
    trainer = module.Trainer(
        model,
        arguments(module.TrainingArguments, case.folder, **changes),
        train_dataset=dataset(),
        optimizers=optimizers,
        **case.options(client),
    )
    trainer.train(str(case.unbroken.folder / "checkpoint-5") if case.resume else None)
    trainer.save_model()
    dist.barrier()
    saved = safetensors.torch.load_file(case.folder / "model.safetensors")
    return trainer.model_wrapped, trainer.optimizer, saved


def with_accelerate(case, model, client):
    kind = functools.partial(accelerate.Accelerator, cpu=True) if case.is_plain else Accelerator
    accelerator = kind(gradient_accumulation_steps=2, **case.options(client))
    optimizer = case.wrapped(model, case.optimizer(model), client)
    optimizer, loader, net, scheduler = accelerator.prepare(
        optimizer, DataLoader(dataset(), batch_size=2), model, case.scheduler(optimizer)
    )
    if case.resume:
        accelerator.load_state(case.unbroken.folder / "checkpoint")
    for epoch in range(case.resume, 2):
        for batch in loader:
            with accelerator.accumulate(net):
                accelerator.backward(net(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(net.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(case.folder / "checkpoint")
    accelerator.wait_for_everyone()
    accelerator.save_model(net, case.folder)
    dist.barrier()
    return net, optimizer, safetensors.torch.load_file(case.folder / "model.safetensors")


def with_lightning(case, model, client):
    nets = []

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            nets.append(self.trainer.strategy.model)
            return self.model(**batch).loss

        def configure_optimizers(self):
            optimizer = case.wrapped(self, case.optimizer(self), client)
            return [optimizer], [{"scheduler": case.scheduler(optimizer), "interval": "step"}]

    module = Module()
    module.model = model
    options = {"devices": 2, "strategy": DDPStrategy(process_group_backend=dist.get_backend())}
    if not case.is_plain:
        options = {"strategy": Strategy(**case.options(client))}
    if case.precision:
        scaler = torch.amp.GradScaler("cpu") if case.precision == "16-mixed" else None
        options["plugins"] = MixedPrecision(case.precision, "cpu", scaler)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        callbacks=ModelCheckpoint(case.folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    resumed = case.unbroken.folder / "epoch=0.ckpt" if case.resume else None
    with mock.patch.dict(os.environ):  # Lightning deletes WORLD_SIZE.
        trainer.fit(module, DataLoader(dataset(), batch_size=2), ckpt_path=resumed)
    return nets[0], trainer.optimizers[0], lightning_weights(case.folder / "epoch=1.ckpt")


def lightning_weights(path):
    return {k.removeprefix("model."): v for k, v in torch.load(path)["state_dict"].items()}


def checkpoint_of(case):
    if case.framework == "lightning":
        return lightning_weights(case.folder / "epoch=0.ckpt")
    folder = case.folder / ("checkpoint-5" if case.framework == "trainer" else "checkpoint")
    return safetensors.torch.load_file(folder / "model.safetensors")


FRAMEWORKS = {"trainer": with_trainer, "accelerate": with_accelerate, "lightning": with_lightning}


def connect(job, mode=MODES["sync"]):
    return aiops.connect_blocking(job=job, mode=mode, rank=RANK, world_size=2, timeout=60)


def table(client, large):
    limit = {"max_state_bytes": 0} if large else {}
    return aiops.torch.Embedding("users", WIDTH, aiops.Adagrad(**ADAGRAD), client=client, **limit)


def train(case):
    job = (case.unbroken if case.same_job else case).name
    with connect(job, MODES.get(case.way, aiops.Sync())) as client:
        client.barrier()
        users = nn.Embedding(6, WIDTH) if case.tables else None
        if case.tables and case.way != "gloo":
            users = table(client, case.large)
        if case.tables and not case.resume:
            users.load_state_dict({"weight": torch.arange(6.0 * WIDTH).view(6, WIDTH).sin() / 20})
            client.barrier()
        model, replicas = Model(RANK + 10 * case.resume, users), []

        def keep(*_):
            replicas[:] = [{k: p.detach().clone() for k, p in model.named_parameters()}]

        def keep_first(*_):
            if not model.seen:
                first.update(copy.deepcopy(model.state_dict()))
                client.barrier()

        first = {}
        if case.way == "async":
            model.register_forward_pre_hook(keep_first)
        with register_optimizer_step_post_hook(keep), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            net, optimizer, saved = FRAMEWORKS[case.framework](case, model, client)
        result = {
            "model": copy.deepcopy(model.state_dict()),
            "optimizer": copy.deepcopy(optimizer.state_dict()["state"]),
            "saved": saved,
            "after the last step": replicas[0],
            "rows": torch.from_numpy(client.pull_rows("users", [*range(6)]))
            if case.large
            else None,
            "before the first step": first,
            "checkpoint": checkpoint_of(case.unbroken),
            "seen": model.seen,
            "has ddp": isinstance(net, DistributedDataParallel),
            "backend": str(dist.get_backend()),
            "sent": client.stats()["bytes_before_compression"],
            "size": sum(param.nbytes for param in model.parameters()),
            "warnings": [str(each.message) for each in said],
        }
        client.barrier()
        return result


def recipe(name, *, share, equal_counts=False, alone=False, resume=False, **changes):
    """Trainer's own classes with a ServerOptimizer, or with `alone` one process without aiops."""
    data, model = dataset(equal_counts), Model(0 if alone else RANK)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    folder = FOLDER / name / str(RANK)
    changes |= {"train_sampling_strategy": "sequential"}
    changes |= {"per_device_train_batch_size": 4 if alone else 2}
    with connect(f"{name} {resume}") as client:
        client.barrier()
        if not alone:
            optimizer = aiops.torch.ServerOptimizer(model, optimizer, client=client)
        transformers.Trainer(
            model,
            arguments(transformers.TrainingArguments, folder, **changes),
            train_dataset=data[RANK::2] if share else data,
            optimizers=(optimizer, None),
        ).train(str(folder / "checkpoint-5") if resume else None)
    return {"model": model.state_dict(), "seen": model.seen}


def lightning_recipe():
    """One device for each trainer, and no strategy."""

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)
            return aiops.torch.ServerOptimizer(self, optimizer, client=client)

    module = Module()
    module.model = Model(RANK)
    with connect("lightning recipe") as client:
        client.barrier()
        lightning.Trainer(
            devices=1,
            max_epochs=1,
            gradient_clip_val=1.0,
            default_root_dir=FOLDER / f"lightning recipe {RANK}",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, DataLoader(dataset(equal_counts=True)[RANK::2], batch_size=2))
    return {"model": module.model.state_dict()}


def one_process():
    model = Model(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    for batch in DataLoader(dataset(equal_counts=True), batch_size=4):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return {"model": model.state_dict()}


def data_parallel(module):
    with connect(f"DataParallel in {module.__name__}") as client:
        model = aiops.torch.DataParallel(Model(RANK), client=client)
        given = arguments(module.TrainingArguments, FOLDER / "unused", use_cpu=True)
        module.Trainer(model, given, train_dataset=dataset()).train()


def without_use_cpu():
    given = arguments(transformers.TrainingArguments, FOLDER / "unused")
    with connect("without use_cpu") as client:
        huggingface.Trainer(Model(RANK), given, train_dataset=dataset(), client=client).train()


def best_model(way):
    """It is evaluated, saved and loaded, in DiLoCo between exchanges, and then trained again."""
    changes = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    changes |= {"load_best_model_at_end": True, "greater_is_better": True}  # So not the last.
    given = arguments(huggingface.TrainingArguments, FOLDER / f"best {way}", **changes)
    with connect(f"best {way}", MODES[way]) as client:
        users = None if way == "diloco" else table(client, large=True)
        model, data = Model(RANK, users), dataset()
        trainer = huggingface.Trainer(
            model, given, train_dataset=data, eval_dataset=data, client=client
        )
        trainer.train()
        result = {"best": trainer.state.best_metric, "step": trainer.state.best_global_step}
        result["loss"] = trainer.evaluate()["eval_loss"]
        given.load_best_model_at_end = False
        trainer.train()
        return result | {"model": model.state_dict(), "later loss": trainer.evaluate()["eval_loss"]}


def unprepared_optimizer():
    with connect("unprepared optimizer") as client:
        accelerator = Accelerator(client=client)
        model = accelerator.prepare(nn.Linear(2, 1))
        accelerator.backward(model(torch.ones(2)).sum())


def attempt(name, function, *args, **kwargs):
    if not re.search(sys.argv[2] if len(sys.argv) > 2 else "", name):
        return
    print(name, flush=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        traceback.print_exc()
        result = {"error": traceback.format_exc(), "of aiops": isinstance(error, aiops.Error)}
    torch.save(result, FOLDER / f"{name}.{RANK}.pt")


def run_all(cases):
    for framework, case in itertools.product(FRAMEWORKS, cases):
        if framework == "lightning" or not case.precision:
            case = dataclasses.replace(case, framework=framework)
            attempt(case.name, train, case)


def main():
    transformers.logging.disable_progress_bar()
    connect("first").close()  # Under torchrun this starts the servers.
    with mock.patch.dict(os.environ):
        for variable in "RANK", "LOCAL_RANK", "WORLD_SIZE":
            del os.environ[variable]
        attempt("recipe alone", recipe, "alone", share=False, alone=True)
        attempt("recipe", recipe, "unequal", share=True)
        attempt("recipe resume", recipe, "unequal", share=True, resume=True)
        attempt("recipe equal alone", recipe, "one", share=False, alone=True, equal_counts=True)
        attempt("recipe equal", recipe, "equal", share=True, equal_counts=True)
    attempt("recipe lightning", lightning_recipe)
    attempt("recipe lightning alone", one_process)

    dist.init_process_group("gloo", (FOLDER / "store").as_uri(), rank=RANK, world_size=2)
    # Without use_cpu, a Trainer that has no GPU runs as one process.
    attempt("recipe launched", recipe, "launched", share=True)
    attempt("without use_cpu", without_use_cpu)
    run_all([Case("gloo"), Case("gloo", tables=True)])
    attempt("recipe use_cpu", recipe, "use_cpu", share=True, use_cpu=True)
    attempt("recipe use_cpu whole", recipe, "whole", share=False, use_cpu=True)
    dist.destroy_process_group()

    dist.init_process_group("aiops")
    cases = [Case("plain"), Case("plain", resume=True), Case("plain", tables=True)]
    for way, tables in itertools.product(["ddp", "sync", "async"], [False, True]):
        cases += [Case(way, tables), Case(way, tables, resume=True)]
    for way, resume in itertools.product(["ddp", "sync", "async"], [False, True]):
        cases += [Case(way, tables=True, large=True, resume=resume)]
    for way in "diloco", "geo":
        cases += [Case(way), Case(way, resume=True)]
    cases += [Case("averaging"), Case("busy geo"), Case("sync", True, own_optimizer=True)]
    cases += [Case(way, way == "sync", resume=True, same_job=True) for way in ("sync", "diloco")]
    cases += [Case(way, True, precision="16-mixed") for way in ("ddp", "sync")]
    run_all([*cases, Case("sync", precision="bf16-mixed")])
    for way in "sync", "async", "diloco":
        attempt(f"best model {way}", best_model, way)
    attempt("unprepared optimizer", unprepared_optimizer)
    for module in transformers, huggingface:
        attempt(f"DataParallel in {module.__name__}", data_parallel, module)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
