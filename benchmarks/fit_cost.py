"""Fit the cost model's weights to tuning journals. Needs no GPU."""

from __future__ import annotations

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import torch

from kgen.formats import Format
from kgen.jit.program import HOPPER, TYPICAL_SMS
from kgen.kernels.mainloops import MAINLOOPS, Spec, parse_tiling
from kgen.kernels.problem import Problem
from kgen.select import cost

Point = tuple[Problem, int, bool]
Times = dict[Point, dict[Spec, float]]

_SMS = TYPICAL_SMS[HOPPER]  # the journals are Hopper's, even where it stood in for another card
_DOUBT = 0.04  # kernels whose estimates differ by this share count as picked with odds of e to 1
_INERTIA = 1e-4  # holds each weight near its last value, where the measurements say little of it


def read(paths: list[Path]) -> Times:
    """Only schemes with their default options are read. A later line replaces an earlier one."""
    times: Times = defaultdict(dict)
    for line in (line for path in paths for line in path.read_text().splitlines()):
        _, key, m, tiling, microseconds = json.loads(line)
        if not microseconds or not (found := re.fullmatch(r"(\w+) ([a-z0-9]+)_([\dx]+)( floats)?", key)):
            continue
        *stack, n, k = map(int, found[3].split("x"))
        problem = Problem(Format(found[2]), n, k, found[1], experts=sum(stack))
        if spec := parse_tiling(problem, tiling):
            times[problem, m, bool(found[4])][spec] = microseconds
    return times


class _Mainloop:
    """One mainloop's measurements as tensors, and the logarithms of its weights."""

    def __init__(self, times: Times, name: str) -> None:
        rows, places = [], []
        for point, ((_, m, floats), timed) in enumerate(times.items()):
            for spec, microseconds in timed.items():
                if spec.mainloop == name:
                    resources, steps = cost.counts(spec, m, _SMS)
                    rows.append([*resources.values(), *steps.values(), floats * cost.quantizer_time(spec)])
                    places.append((point, microseconds, microseconds / min(timed.values())))
        self._names, self._sizes = [*resources, *steps], [len(resources), len(steps)]
        self._counts = torch.tensor(rows)
        self.places = torch.tensor(places)
        known = json.loads(cost.WEIGHTS_FILE.read_text())[name]
        self.start = torch.tensor([known.get(each, 0.2) for each in self._names]).clamp_min(0.01).log()
        self.logs = self.start.clone().requires_grad_()

    def estimates(self) -> torch.Tensor:
        busy, rest = (self._counts[:, :-1] * self.logs.exp()).split(self._sizes, dim=1)
        total: torch.Tensor = busy.norm(cost.SHARPNESS, dim=1) + rest.sum(1) + self._counts[:, -1]
        return total

    def weights(self) -> dict[str, float]:
        return {name: round(weight, 3) for name, weight in zip(self._names, self.logs.exp().tolist())}


def fit(times: Times) -> dict[str, dict[str, float]]:
    """First for the times themselves, and then also for the order within each point."""
    timed = {spec.mainloop for known in times.values() for spec in known}
    mainloops = {name: _Mainloop(times, name) for name in MAINLOOPS if name in timed}
    points, measured, slowness = torch.cat([each.places for each in mainloops.values()]).T
    points = points.long()
    optimizer = torch.optim.Adam([each.logs for each in mainloops.values()], lr=0.03)
    for step in range(2000):
        optimizer.zero_grad()
        errors = (torch.cat([each.estimates() for each in mainloops.values()]) / measured).log()
        loss = ((errors.square() + 1e-3).sqrt() / slowness).mean()  # errors among the slow ones matter less
        loss = loss + _INERTIA * sum((each.logs - each.start).square().sum() for each in mainloops.values())
        if step >= 800:
            odds = torch.exp(-(errors + slowness.log()) / _DOUBT)
            chances = odds / torch.zeros(len(times)).index_add(0, points, odds)[points]
            loss = loss + chances @ slowness.log() / len(times)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    print(f"{len(errors)} measurements, median error {errors.abs().median():.1%}")
    return {name: each.weights() for name, each in mainloops.items()}


def regret(times: Times) -> float:
    """How much slower the model's pick among the measured kernels is than the fastest of them."""
    ratios = []
    for (_, m, _), known in times.items():
        pick = min(known, key=lambda spec: cost.total(spec, *cost.counts(spec, m, _SMS)))
        ratios.append(known[pick] / min(known.values()))
    return geometric_mean(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("journals", nargs="+", type=Path)
    times = read(parser.parse_args().journals)
    weights = json.loads(cost.WEIGHTS_FILE.read_text()) | fit(times)
    cost.WEIGHTS_FILE.write_text(json.dumps(weights, indent=1) + "\n")
    print(f"on these {len(times)} points its picks take {regret(times):.3f} times the best")


if __name__ == "__main__":
    main()
