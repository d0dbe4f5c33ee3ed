"""Trains a CNN on Fashion-MNIST, with its optimizer on the servers.

Debian's dataset-fashion-mnist puts the data in /usr/share/datasets/fashion-mnist. For several
trainers, set AIOPS_SERVERS, WORLD_SIZE and each one's RANK.
"""

import argparse
import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

import aiops.torch

BATCH = 128  # Over all trainers.


def read_idx(folder: Path, name: str, dimensions: int) -> Tensor:
    """An IDX file of bytes, gzipped or not."""
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        sys.exit(f"{folder} has neither {name}.gz nor {name}; name the folder of Fashion-MNIST")
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        magic, *shape = struct.unpack_from(f">{1 + dimensions}I", data)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        sys.exit(f"cannot read {path} ({error}); fetch it again")
    body = bytearray(data[4 * (1 + dimensions) :])
    if magic != 0x800 + dimensions or not body or len(body) != math.prod(shape):
        sys.exit(f"{path} is not a whole IDX file of {dimensions} dimensions; fetch it again")
    return torch.frombuffer(body, dtype=torch.uint8).view(shape)


def load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    images = read_idx(folder, f"{part}-images-idx3-ubyte", 3)
    labels = read_idx(folder, f"{part}-labels-idx1-ubyte", 1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        sys.exit(f"{folder} does not hold one 28 x 28 image for each label from 0 to 9")
    return images[:, None] / 255 - 0.3, labels.long()


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.MaxPool2d(2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 5 * 5, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--local", action="store_true", help="one process without aiops, to compare"
    )
    args = parser.parse_args()
    images, labels = (each.to(args.device) for each in load(args.folder, "train"))
    test_images, test_labels = (each.to(args.device) for each in load(args.folder, "t10k"))

    torch.manual_seed(0)
    model = network().to(args.device)
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    rank, trainers = 0, 1
    if not args.local:
        optimizer = aiops.torch.ServerOptimizer(model, optimizer)
        client = aiops.torch.shared_client()
        rank, trainers = client.rank or 0, client.world_size or 1

    steps = len(labels) // BATCH
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * steps)
    for _ in range(args.epochs):
        for batch in torch.randperm(len(labels))[: steps * BATCH].view(steps, BATCH):
            mine = batch[rank::trainers]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[mine]), labels[mine]).backward()
            optimizer.step()
            schedule.step()

    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in test_images.split(500)])
    print(f"rank {rank}: test accuracy {(guesses == test_labels).float().mean():.2%}")


if __name__ == "__main__":
    main()
