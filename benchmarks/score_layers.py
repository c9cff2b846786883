"""kgen's speed over its peers, from the rows of block.py or moe.py."""

from __future__ import annotations

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

Rows = list[list[str]]


def blocks(rows: Rows) -> Iterator[str]:
    """Over the best peer with its best glue, as geometric means over the models."""
    own, best = {}, defaultdict(list)
    for model, scheme, m, variant, glue, time in rows:
        if glue == "own":
            own[scheme, m, model] = float(time)
        elif not variant.startswith("kgen"):
            best[scheme, m, model].append(float(time))
    ratios: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for point in (point for point in own if point in best):
        ratios[point[:2]][point[2]] = min(best[point]) / own[point]
    return (_line(f"{scheme} at {m}", each) for (scheme, m), each in ratios.items())


def expert_layers(rows: Rows) -> Iterator[str]:
    """Over each library at its best, as geometric means over the token counts."""
    own = {(model, scheme, m): float(time) for model, m, scheme, variant, time in rows if variant == "kgen"}
    ratios: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    for model, m, scheme, variant, time in rows:
        if not variant.startswith("kgen") and (model, scheme, m) in own:
            by_tokens, ratio = (
                ratios[model, scheme, variant.split("-")[0]],
                float(time) / own[model, scheme, m],
            )
            by_tokens[m] = min(ratio, by_tokens.get(m, ratio))
    return (_line(f"{model} {scheme} over {peer}", each) for (model, scheme, peer), each in ratios.items())


def _line(title: str, ratios: dict[str, float]) -> str:
    each = ", ".join(f"{name}: {ratio:.2f}" for name, ratio in ratios.items())
    return f"{title}: {geometric_mean(ratios.values()):.2f} ({each})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, nargs="+")
    rows = [row for path in parser.parse_args().times for row in csv.reader(path.read_text().splitlines())]
    print(*blocks([row for row in rows if len(row) == 6]), sep="\n")
    print(*expert_layers([row for row in rows if len(row) == 5]), sep="\n")


if __name__ == "__main__":
    main()
