"""Simulate the engine under faults: python -m tests.simulation 17 --trace, or 0:20000."""

import argparse
import gc
import sys
import time
from collections import Counter
from contextlib import nullcontext

from tests.simulation.breakages import BREAKAGES
from tests.simulation.world import simulate


def seeds(text):
    first, _, end = text.partition(":")
    if not (chosen := range(int(first), int(end) if end else int(first) + 1)):
        raise ValueError(text)
    return chosen


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", type=seeds, help="a seed, or FIRST:END, which leaves END out")
    parser.add_argument("--trace", action="store_true", help="print every commit, effect and fault")
    parser.add_argument("--digest", action="store_true", help="print the SHA-256 of each trace")
    parser.add_argument("--break", dest="breakage", choices=BREAKAGES, help="break the engine first")
    options = parser.parse_args()
    gc.freeze()  # or a fifth of the time goes on looking through the imported modules
    failed, totals, began = 0, Counter(), time.process_time()
    with BREAKAGES[options.breakage].applied() if options.breakage else nullcontext():
        for done, seed in enumerate(options.seeds, 1):
            world = simulate(seed)
            totals.update(world.faults, runs=len(world.tables.runs), effects=len(world.checks.effects))
            for line in world.trace if options.trace else ():
                print(f"{line[0]:.4f}", *line[1:])
            if options.digest:
                print(seed, world.digest)
            for check, detail in world.checks.violations[:1]:
                failed += 1
                print(f"Seed {seed} breaks {check} {detail}", flush=True)
            if done % 500 == 0 or done == len(options.seeds):
                spent = time.process_time() - began
                print(f"{done} seeds, {failed} failed, {spent:.0f} s of CPU", file=sys.stderr)
    print(", ".join(f"{name}: {number}" for name, number in sorted(totals.items())), file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
