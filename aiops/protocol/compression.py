"""How compressed values lie in memory. docs/reference/protocol.md has the format."""

from __future__ import annotations

import numpy as np

from wire import DType

CODE_BYTES = {"fp16": 2, "bf16": 2, "int8": 1}
GROUP_MAX = 128
WORD = np.dtype(np.int32)

FLOAT32_MAX, FLOAT32_TINY = float(np.finfo(np.float32).max), float(np.finfo(np.float32).tiny)
BFLOAT16_MAX = float.fromhex("0x1.fep127")
EXPONENT_BITS = 0x7F800000
FP16_UNIT = 2.0**-14  # Times the power of two below a group's peak: codes stay under 2**15.


class Layout:
    """Rows of `width` values, each cut into groups. A group is a float32 scale, then its codes.

    A dense gradient is one row. So groups never depend on blocks, nor results on the servers.
    """

    def __init__(self, codec: str, width: int) -> None:
        self.codec = codec
        self.width = width
        self.group = 4 * _ceil(_ceil(width, _ceil(width, GROUP_MAX)), 4)
        self.groups = _ceil(width, self.group)
        self.group_words = 1 + self.group * CODE_BYTES[codec] // 4
        self.row_words = self.groups * self.group_words

    def saves_bytes(self, dtype: DType) -> bool:
        return self.row_words * WORD.itemsize < self.width * dtype.itemsize

    def words_of(self, span: slice) -> slice:
        """Returns the words of the groups that cover these values of a row."""
        first, stop = span.start // self.group, _ceil(span.stop, self.group)
        return slice(first * self.group_words, stop * self.group_words)


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
