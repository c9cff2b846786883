"""Compare the cost model's picks with the tuner's, and exit non-zero if they take over 10% longer.

usage: untuned.py BEFORE.csv AFTER.csv   (run.py's output for the untuned cases, without and with their table)
"""

from __future__ import annotations

import sys
from statistics import geometric_mean

from score import read_times
from suite import UNTUNED_CASES
from verdict import own_time

MOST = 1.1


def main(before_path: str, after_path: str) -> int:
    before, after = read_times([before_path]), read_times([after_path])
    ratios = {case: own_time(before, case) / own_time(after, case) for case in UNTUNED_CASES}
    for case in sorted(ratios, key=ratios.__getitem__)[-10:]:  # a cliff in M would show among these
        print(*case[1:], f"{ratios[case]:.2f}", sep=",")
    mean = geometric_mean(ratios.values())
    print(f"{'FAIL' if mean > MOST else 'PASS'}: {mean:.3f} times the tuner's, at most {MOST}")
    return int(mean > MOST)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
