"""The saved form of a weight. Every version written here must load for ever: see docs/schemes.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping

import torch

from kgen.common import jsonfile
from kgen.common.bit_stream import from_bit_stream, to_bit_stream
from kgen.common.checks import checked_tensor
from kgen.common.sizes import MAX_K, MAX_N, ceil_div, checked_experts, checked_size
from kgen.common.tensors import row_chunks
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format, Part, weight_format
from kgen.quant.plain import PlainWeight
from kgen.quant.validation import checked_plain, with_given_groups
from kgen.weight import stacking

VERSION = 1


def save(plain: PlainWeight) -> dict[str, torch.Tensor]:
    weights, (n, k) = plain.weights, plain.codes.shape
    stream = plain.codes.new_empty((n, ceil_div(k * weights.bits, 8)), dtype=torch.uint8)
    for rows in row_chunks(n, k):
        stream[rows] = to_bit_stream(plain.codes[rows].view(torch.uint8), weights.bits)
    declared = weights.saved_parts(n, k)
    return {"header": _header(plain.format, [n, k], stream.device), "codes": stream} | {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in weights.to_saved(plain.part_tensors).items()
        if name in declared
    }


def save_experts(
    format: Format, count: int, plain_for: Callable[[int], PlainWeight]
) -> dict[str, torch.Tensor]:
    stack = stacking.Stack(weight_format(format), count)
    for expert in range(count):
        stack.add(save(plain_for(expert)))
    shape = [count, *_read_header(stack.tensors)[1]]
    return stack.tensors | {"header": _header(format, shape, stack.tensors["header"].device)}


def split_experts(state: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """The state of each expert, if there are any."""
    format, shape = _read_header(state)
    if len(shape) == 2:
        return []
    weights = weight_format(format)
    for name in state.keys() & weights.own_names:
        if getattr(state[name], "shape", ())[:1] != (shape[0],):
            raise ArgumentError(f"state[{name!r}] must be a tensor with a first dimension of E = {shape[0]}")
    header = {"header": _header(format, shape[1:], state["header"].device)}
    return [stacking.of_expert(weights, state, expert) | header for expert in range(shape[0])]


def load(state: Mapping[str, torch.Tensor]) -> PlainWeight:
    format, (n, k) = _read_header(state)
    weights = weight_format(format)
    declared = {"codes": Part("uint8", (n, ceil_div(k * weights.bits, 8)))}
    declared |= with_given_groups(weights.saved_parts(n, k), state)
    expected = {name: part for name, part in declared.items() if name in state or not part.optional}
    if state.keys() != {"header", *expected}:
        raise ArgumentError(f"state of {format} must hold {['header', *expected]}; got {list(state)}")
    tensors = {
        name: checked_tensor(f"state[{name!r}]", state[name], [getattr(torch, part.dtype)], part.shape)
        for name, part in expected.items()
    }

    stream = tensors.pop("codes")
    codes = stream.new_empty((n, k))
    for rows in row_chunks(n, k):
        codes[rows] = from_bit_stream(stream[rows], weights.bits, k)
    codes = codes.view(getattr(torch, weights.code_dtype))
    if codes.dtype == torch.int8:  # extend the sign
        codes = codes << (8 - weights.bits) >> (8 - weights.bits)
    return checked_plain(format, codes, weights.from_saved(tensors), fixed=format.options)


def _header(format: Format, shape: list[int], device: torch.device) -> torch.Tensor:
    text = json.dumps(
        {"version": VERSION, "scheme": format.scheme, "options": format.options, "shape": shape}
    )
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)


def _read_header(state: Mapping[str, torch.Tensor]) -> tuple[Format, list[int]]:
    if not isinstance(state, Mapping):
        raise ArgumentTypeError(f"state must be a dict of tensors; got {type(state).__name__}")
    if "header" not in state:
        raise ArgumentError(f"state must hold 'header', as Weight.state_dict() does; got {list(state)}")
    text = bytes(checked_tensor("state['header']", state["header"], [torch.uint8]).flatten().tolist())
    try:
        header = jsonfile.parse(text.decode(), "it")
        if header["version"] == VERSION:
            *experts, n, k = header["shape"]
            format = Format(header["scheme"], **header["options"])
            shape = [checked_size("N", n, 1, MAX_N), checked_size("K", k, 1, MAX_K)]
            if experts:
                (count,) = experts
                shape.insert(0, checked_experts("E", count, n))
            return format, shape
    except (ValueError, TypeError, KeyError) as error:
        raise ArgumentError(
            f"state['header'] must describe a weight; got {text[:200]!r} ({error})"
        ) from error
    raise ArgumentError(f"state must be of version {VERSION}; got {header['version']!r}: upgrade kgen")
