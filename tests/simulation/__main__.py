"""`python -m tests.simulation` runs 10,000 seeds, and `--trace SEED` shows one."""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from tests.simulation.replicated.world import ReplicatedWorld
from tests.simulation.resizing import ResizedWorld
from tests.simulation.world import World, simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--replicas", action="store_true", help="a replicated job, whose servers fail")
parser.add_argument("--resizes", action="store_true", help="a job that moves, whose movers die")
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--seeds", type=int, default=10_000)
parser.add_argument("--trace", type=int, metavar="SEED")
arguments = parser.parse_args()
kind = ReplicatedWorld if arguments.replicas else ResizedWorld if arguments.resizes else World

if arguments.trace is not None:
    print(simulate(arguments.trace, print, kind))
    sys.exit()
gc.freeze()  # Else each full collection goes through all that was imported.
gc.set_threshold(100_000)
seen, failures, start = Counter(), 0, time.process_time()
for seed in range(arguments.first, arguments.first + arguments.seeds):
    try:
        seen += simulate(seed, kind=kind)
    except Exception as error:
        failures += 1
        print(f"seed {seed}: {traceback.format_exception_only(error)[0].strip()[:300]}", flush=True)
print(f"{failures} of {arguments.seeds} seeds failed. Seen: {dict(sorted(seen.items()))}")
print(f"It took {time.process_time() - start:.0f} s of one core.")
sys.exit(failures > 0)
