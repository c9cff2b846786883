"""Tunes a model's problems inside the process that serves it, and puts the result to use."""

from __future__ import annotations

import logging
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from kgen.common.checks import refuse_capture
from kgen.jit import jobs
from kgen.kernel import _forget_kernels
from kgen.kernels.space import m_buckets
from kgen.runtime import call
from kgen.select import tables
from kgen.tuning import search
from kgen.tuning.journal import Key
from kgen.tuning.layers import Use

_log = logging.getLogger("kgen")


def tune_and_adopt(uses: Sequence[Use], max_m: int, seconds: float) -> Path:
    """Each kind of card gets a table, and a share of the time. Returns the first table's path."""
    by_card = defaultdict(list)
    for use in uses:
        refuse_capture("tuning", use.device)
        by_card[torch.cuda.get_device_name(use.device)].append(use)
    jobs.check_writable(folder := jobs.target_folder(None))
    paths = [folder / f"tuned-{re.sub('[^a-z0-9]+', '-', card.lower())}.json" for card in by_card]
    for path, own in zip(paths, by_card.values()):
        points = _points(own, max_m)
        with _apart_from_caller(own[0].device):
            measured, wrong, untuned = search.extend_table(points, path, seconds / len(paths))
        tables.adopt(path)
        call.forget_choices()
        _forget_kernels()
        _log.info("measured %d kernels. For later processes, name %s in KGEN_TABLES", measured, path)
        if wrong:
            _log.warning("kgen: %d kernels gave a wrong result in tuning, and are left out", wrong)
        if untuned:
            _log.warning("kgen: %d of %d entries are still untuned: tune again", untuned, len(points))
    return paths[0]


def _points(uses: Sequence[Use], max_m: int) -> list[search.Point]:
    points: dict[Key, search.Point] = {}
    for use in uses:
        # An entry serves every type, and the bench takes 16 bits in and out.
        dtype = "bf16" if use.problem.dtype == "f32" else use.problem.dtype
        problem = replace(use.problem, dtype=dtype, out_dtype=dtype)
        buckets = m_buckets(problem)
        most_rows = max_m * (problem.experts or 1)  # every expert may take every token
        for m in buckets[: bisect_left(buckets, most_rows) + 1]:
            for point in search.points_for(problem, m):
                if not (point.floats and use.static):
                    points.setdefault(point.key, point)
    return list(points.values())


@contextmanager
def _apart_from_caller(device: torch.device) -> Iterator[None]:
    """The tuner works on the current GPU, draws random numbers, and captures graphs."""
    indices = [device.index] if device.type == "cuda" else []
    with (
        torch.cuda.device(indices[0] if indices else -1),
        torch.random.fork_rng(indices),
        torch.inference_mode(False),  # a capture in that mode can break later ones outside it
        torch.autocast(device.type, enabled=False),
    ):
        try:
            yield
        finally:
            torch.cuda.empty_cache()  # a server sizes its KV cache by what is free
