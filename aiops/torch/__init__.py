"""PyTorch on aiops. It is built on the public client alone, and needs the extra `torch`."""

from aiops.torch import distributed  # noqa: F401  It registers the backend "aiops".
from aiops.torch.client import reading_from, shared_client
from aiops.torch.collection import EmbeddingBagCollection, PooledFeatures
from aiops.torch.data_parallel import DataParallel
from aiops.torch.embedding import Embedding, EmbeddingBag
from aiops.torch.lookups import lookup
from aiops.torch.optimizer import ServerOptimizer
from aiops.torch.state import pull_state_dict
from aiops.torch.stepping import step

__all__ = [
    "DataParallel",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "PooledFeatures",
    "ServerOptimizer",
    "lookup",
    "pull_state_dict",
    "reading_from",
    "shared_client",
    "step",
]
