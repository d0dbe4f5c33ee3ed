"""Keeps replicas equal where `nn.Embedding(max_norm=)` shortens the rows that it looks up."""

from __future__ import annotations

import torch
from torch import nn

import aiops
from aiops.torch.structure import Structure


def share_renormed_rows(client: aiops.BlockingClient, prefix: str, structure: Structure) -> None:
    """Shortens here each row that another trainer's forward pass has. All trainers call it."""
    for path, module in sorted(structure.embeddings.items()):
        if module.max_norm is None:
            continue
        weight = module.weight.detach()
        norms = torch.linalg.vector_norm(weight, module.norm_type, dim=1)
        short = norms <= module.max_norm * (1 + 4 * torch.finfo(weight.dtype).eps)
        anywhere = short.to(torch.uint8)
        client.all_reduce(f"{prefix}/{path} max_norm", anywhere, "max")
        if len(rows := (anywhere.bool() & ~short).nonzero().flatten()):
            nn.functional.embedding(rows, weight, None, module.max_norm, module.norm_type)
