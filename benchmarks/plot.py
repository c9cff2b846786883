"""Plot each scheme's speed-up against M, over its fastest peer and over unquantized cuBLAS.

usage: plot.py PICTURE.svg TIMES.csv [TIMES.csv ...]
"""

from __future__ import annotations

import sys
from collections import defaultdict
from statistics import geometric_mean

import matplotlib.pyplot as plt
from score import best_peer, family, read_times
from suite import CASES


def main(picture: str, *paths: str) -> None:
    times = read_times(list(paths))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kgen"})
    figure, panels = plt.subplots(2, 3, figsize=(10, 5.5), sharex=True, layout="constrained")
    rivals = {"fastest peer": best_peer, "cuBLAS bf16": lambda row: row.get("cublas-bf16")}
    for panel, scheme in zip(panels.flat, sorted(set(map(family, CASES))), strict=True):
        for color, (name, time_of) in enumerate(rivals.items()):
            by_m = defaultdict(list)
            for case in CASES:
                if family(case) == scheme and "kgen" in times[case] and (theirs := time_of(times[case])):
                    by_m[case.m].append(theirs / times[case]["kgen"])
            ms = sorted(by_m)
            panel.plot(ms, [geometric_mean(by_m[m]) for m in ms], color=f"C{color}", label=f"over {name}")
            dots = [(m, ratio) for m in ms for ratio in by_m[m]]
            panel.scatter(*zip(*dots), s=8, alpha=0.5, color=f"C{color}")
        panel.axhline(1, color="gray", linewidth=0.8)
        panel.set(title=scheme, xscale="log", yscale="log")
        panel.set_yticks([1, 2, 5, 10, 50] if scheme == "w4a4" else [1, 1.5, 2, 3, 5])
        panel.yaxis.set(major_formatter="{x:g}×", minor_formatter="")
    panels[0, 0].legend()
    figure.supxlabel("M, tokens")
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
