"""Cutting and joining weights without changing any value. What cannot be exact is refused."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kgen.common.sizes import ceil_div
from kgen.errors import ArgumentError
from kgen.formats.grouping import fitting_format
from kgen.formats.parts import ALL_ROWS, SHARED
from kgen.quant.plain import PlainWeight
from kgen.quant.regrouping import regrouped


def cut_rows(plain: PlainWeight, start: int, stop: int) -> PlainWeight:
    by_row = {name: part.rows for name, part in plain.parts.items() if part.rows != SHARED}
    parts = {name: plain.tensors[name][_entries(start, stop, size)] for name, size in by_row.items()}
    return _fitting(plain.replaced(None, codes=plain.codes[start:stop], **parts))


def cut_columns(plain: PlainWeight, start: int, stop: int) -> PlainWeight:
    format, whole = plain.format, stop - start == plain.codes.shape[1]
    if plain.weights.activations.mixes_columns and not whole:
        raise ArgumentError(f"dim must not be K's for {format.scheme}, whose rotation mixes all of K")
    by_column = {name: part.columns for name, part in plain.parts.items() if part.columns}
    plain = plain.replaced(codes=plain.codes[:, start:stop])
    if not (by_column and "g_idx" in plain.weights.parts(1, 1)):
        parts = {
            name: plain.tensors[name][:, _entries(start, stop, size)] for name, size in by_column.items()
        }
        return plain.replaced(None, **parts)

    if "g_idx" in plain.tensors:
        g_idx = plain.tensors["g_idx"][start:stop]
    else:
        g_idx = torch.arange(start, stop, device=plain.codes.device) // format.group_size
    if not whole:  # what is left of each group may fit smaller groups that repeat its scales
        format = fitting_format(format, g_idx.unique(return_counts=True)[1].tolist())
    return _fitting(regrouped(plain.replaced(format), g_idx))


def _fitting(shard: PlainWeight) -> PlainWeight:
    """A format's bounds may compare scales with one another, and a shard has other neighbours."""
    return shard.generalized() if shard.weights.misfit(shard.tensors) else shard


def _entries(start: int, stop: int, size: int) -> slice:
    """Of a part that has one for each `size` rows or columns."""
    entries = slice(start // size, ceil_div(stop, size))
    if start % size and entries.stop - entries.start > 1:
        raise ArgumentError(f"start must be a multiple of {size}, the size of a scale block; got {start}")
    return entries


def join_rows(plains: Sequence[PlainWeight]) -> PlainWeight:
    first = plains[0]
    for index, plain in enumerate(plains):
        _check_joinable(f"weights[{index}]", plain, first, last=index == len(plains) - 1)
    for_all = [name for name, part in first.parts.items() if part.rows == ALL_ROWS]
    if not all(plain.format == first.format and _agree(plain, first, for_all) for plain in plains):
        plains = [plain.generalized() for plain in plains]
    by_row = [name for name, part in plains[0].parts.items() if part.rows not in (SHARED, ALL_ROWS)]
    parts = {name: torch.cat([plain.tensors[name] for plain in plains]) for name in by_row}
    codes = torch.cat([plain.codes.view(torch.uint8) for plain in plains]).view(first.codes.dtype)
    return plains[0].replaced(None, codes=codes, **parts)


def _agree(one: PlainWeight, other: PlainWeight, names: Sequence[str]) -> bool:
    pairs = ((one.tensors.get(name), other.tensors.get(name)) for name in names)
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


def _check_joinable(name: str, plain: PlainWeight, first: PlainWeight, *, last: bool) -> None:
    (n, k), device = plain.codes.shape, plain.codes.device
    if plain.weights.general_format != first.weights.general_format:
        raise ArgumentError(f"{name} must be {first.format}, as weights[0] is; got {plain.format}")
    if k != first.codes.shape[1]:
        raise ArgumentError(f"{name} must have K = {first.codes.shape[1]}, as weights[0] has; got {k}")
    if device != first.codes.device:
        raise ArgumentError(f"{name} must be on {first.codes.device}, as weights[0] is; got {device}")
    for key, part in plain.weights.all_parts(n, k).items():
        if part.rows == SHARED and not _agree(plain, first, [key]):
            meaning = f"{part.meaning} ({key})" if part.meaning else key
            raise ArgumentError(f"{name} must have the same {meaning} as weights[0]; got another")
        if part.rows not in (SHARED, ALL_ROWS) and n % part.rows and not last:
            raise ArgumentError(
                f"{name} must end on a scale block, with N a multiple of {part.rows}; got {n}"
            )
