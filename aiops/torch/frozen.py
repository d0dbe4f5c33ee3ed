"""The frozen weights that `store_frozen=False` leaves off the servers, known by their checksums."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from aiops.protocol.model_layout import ModelLayout
from aiops.torch.fingerprints import Fingerprints
from aiops.torch.structure import Structure, dtype_name


class LeftOff:
    """One model's weights that only the trainers have. A checksum takes a copy from a GPU, so it
    is made again only when a fingerprint has changed."""

    def __init__(self) -> None:
        self.checksums: dict[Tensor, str] = {}
        self._places: list[object] = []
        self._fingerprints = Fingerprints([], exact=True)

    def choose(self, params: Iterable[Tensor]) -> None:
        self.checksums = {param: self.checksums.get(param) or checksum(param) for param in params}

    def by_key(self, structure: Structure) -> dict[str, str]:
        keys = structure.keys.parameters if self.checksums else {}
        return {key: self.checksums[p] for key, p in keys.items() if p in self.checksums}

    def changes(self) -> dict[Tensor, str]:
        """The new checksums of the weights that have other values than `checksums` says."""
        params = list(self.checksums)
        places: list[object] = [(id(p), p.data_ptr(), p.shape, p.stride(), p.dtype) for p in params]
        if places == self._places:
            suspects = [params[index] for index in self._fingerprints.changes()]
        else:
            suspects, self._fingerprints = params, Fingerprints(params, exact=True)
        found = {p: now for p in suspects if (now := checksum(p)) != self.checksums[p]}
        if suspects and not found:  # Else they stay suspects until `checksums` has been updated.
            self._fingerprints.take()
        self._places = [] if found and places != self._places else places
        return found


def checksum(param: Tensor) -> str:
    """It is the same on every device, and for every order in memory."""
    values = param.detach().cpu().contiguous().flatten()
    crc = zlib.crc32(values.view(torch.uint8).numpy().data) if len(values) else 0
    return f"{dtype_name(param)}{list(param.shape)} with CRC-32 {crc:08x}"


def require_same(structure: Structure, layout: ModelLayout, where: str) -> None:
    """Raises unless a model has the weights that this layout leaves off the servers."""
    own = structure.keys.parameters
    layout.require_frozen({key: checksum(own[key]) for key in layout.frozen if key in own}, where)
