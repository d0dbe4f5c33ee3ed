"""Python runs this in each process that a test starts, as those inherit pytest's import path.

One that imports torch would else spend a quarter of its life in the garbage collector, most of it
while it starts and ends.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
