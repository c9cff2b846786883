"""Fit the cost model's weights to tuning journals, and say how good its picks are. Needs no GPU."""

from __future__ import annotations

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import torch

from kgen.formats import Format
from kgen.layer import Layer
from kgen.runtime import cost
from kgen.space import TYPICAL_SMS
from kgen.spec import MAINLOOPS, Spec, parse_tiling

Problem = tuple[Layer, int, bool]
Times = dict[Problem, dict[Spec, float]]


def read(paths: list[Path]) -> Times:
    """Only schemes with their default options are read. A later line replaces an earlier one."""
    times: Times = defaultdict(dict)
    for line in (line for path in paths for line in path.read_text().splitlines()):
        _, key, m, tiling, microseconds = json.loads(line)
        if not microseconds or not (found := re.fullmatch(r"(\w+) ([a-z0-9]+)_([\dx]+)( floats)?", key)):
            continue
        *stack, n, k = map(int, found[3].split("x"))
        layer = Layer(Format(found[2]), n, k, found[1], experts=sum(stack))
        if spec := parse_tiling(layer, tiling):
            times[layer, m, bool(found[4])][spec] = microseconds
    return times


def fit(times: Times, mainloop: str) -> dict[str, float]:
    rows, measured, importance = [], [], []
    for (layer, m, floats), known in times.items():
        best = min(known.values())
        for spec, microseconds in known.items():
            if spec.mainloop == mainloop:
                resources, steps = cost.counts(spec, m, TYPICAL_SMS[layer.arch])
                steps["second_launch"] *= floats or layer.preparation == "expand"
                rows.append([*resources.values(), *steps.values()])
                measured.append(microseconds)
                importance.append(best / microseconds)  # errors among the slow ones matter less
    counts, wanted, share = torch.tensor(rows), torch.tensor(measured).log(), torch.tensor(importance)
    logs = torch.tensor([0.0] * len(resources) + [-1.5] * len(steps), requires_grad=True)
    optimizer = torch.optim.Adam([logs], lr=0.03)
    for _ in range(1500):
        optimizer.zero_grad()
        busy, rest = (counts * logs.exp()).split([len(resources), len(steps)], dim=1)
        errors = (busy.norm(cost.SHARPNESS, dim=1) + rest.sum(1)).log() - wanted
        ((errors.square() + 1e-3).sqrt() @ share / share.sum()).backward()
        optimizer.step()
    print(f"{mainloop}: {len(rows)} measurements, median error {errors.abs().median():.1%}")
    weights = (round(weight, 3) for weight in logs.exp().tolist())
    return dict(zip([*resources, *steps], weights, strict=True))


def regret(times: Times) -> float:
    """How much slower the model's pick among the measured kernels is than the fastest of them."""
    ratios = []
    for (layer, m, _), known in times.items():
        pick = min(known, key=lambda spec: cost.estimate(spec, m, TYPICAL_SMS[layer.arch]))
        ratios.append(known[pick] / min(known.values()))
    return geometric_mean(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("journals", nargs="+", type=Path)
    times = read(parser.parse_args().journals)
    weights = {mainloop: fit(times, mainloop) for mainloop in MAINLOOPS}
    cost.WEIGHTS_FILE.write_text(json.dumps(weights, indent=1) + "\n")
    print(f"on these {len(times)} problems its picks take {regret(times):.3f} times the best")


if __name__ == "__main__":
    main()
