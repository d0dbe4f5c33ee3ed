"""With atheris installed: `python -m tests.fuzz TARGET -max_total_time=60`.

It takes libFuzzer's options. A failing input is written to a file, which replays it if named.
"""

import importlib
import os
import sys
import warnings
from pathlib import Path

import atheris

TARGETS = {
    "decoder": ("tests.fuzz.decoder", "decode_frames"),
    "handlers": ("tests.fuzz.handlers", "serve_requests"),
    "checkpoint": ("tests.checkpoint.fuzz", "read_checkpoint"),
}
# Numba cannot compile instrumented bytecode.
COMPILED = [
    f"aiops.kernels.{name}"
    for name in ("arithmetic", "codecs", "primitives", "routing", "table_kernels")
]

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: python -m tests.fuzz {{{','.join(TARGETS)}}} [libFuzzer's options]")
# Kernels that check their indices, kept apart from the ordinary ones.
cache = Path(os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).parent / "__pycache__", "checked")
os.environ |= {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(cache)}
module, function = TARGETS[sys.argv.pop(1)]
with atheris.instrument_imports(include=["aiops", "wire"], exclude=COMPILED):
    target = getattr(importlib.import_module(module), function)
for first in range(8):  # Compiles the kernels, before anything is timed.
    target(bytes([first]))
warnings.simplefilter("error")
atheris.Setup([sys.argv[0], "-max_len=64", "-len_control=0", *sys.argv[1:]], target)
atheris.Fuzz()
