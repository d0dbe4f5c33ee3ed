"""`python -m tests.simulation` runs 10,000 seeds, and `--trace SEED` shows one."""

import argparse
import sys
import traceback
from collections import Counter

from tests.simulation.world import simulate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--seeds", type=int, default=10_000)
parser.add_argument("--trace", type=int, metavar="SEED")
arguments = parser.parse_args()

if arguments.trace is not None:
    print(simulate(arguments.trace, print))
    sys.exit()
seen, failures = Counter(), 0
for seed in range(arguments.first, arguments.first + arguments.seeds):
    try:
        seen += simulate(seed)
    except Exception as error:
        failures += 1
        print(f"seed {seed}: {traceback.format_exception_only(error)[0].strip()[:300]}", flush=True)
print(f"{failures} of {arguments.seeds} seeds failed. Seen: {dict(sorted(seen.items()))}")
sys.exit(failures > 0)
