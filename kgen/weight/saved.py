"""The saved form of a weight. Every version written here must load for ever: see docs/schemes.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import fields

import torch

from kgen.common import jsonfile
from kgen.common.bit_stream import from_bit_stream, to_bit_stream
from kgen.common.checks import checked_tensor
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import MAX_K, MAX_N, Format, ceil_div, checked_experts, checked_size, scheme_of
from kgen.formats.microscales import from_bytes, to_bytes
from kgen.formats.plain import Coding, PlainWeight, code_dtype, row_chunks, scales_shape
from kgen.quant.validation import checked_layer, with_fitting_scale_bits
from kgen.weight import stacking

VERSION = 1
_OPTIONAL = ("g_idx", "input_scale", "levels", "global_scale")


def save(layer: PlainWeight) -> dict[str, torch.Tensor]:
    format, (n, k) = layer.format, layer.codes.shape
    device = layer.codes.device
    stream = torch.empty((n, ceil_div(k * format.bits, 8)), dtype=torch.uint8, device=device)
    for rows in row_chunks(n, k):
        stream[rows] = to_bit_stream(layer.codes[rows].view(torch.uint8), format.bits)
    small = {"scales": layer.scales, **(vars(layer.coding) if layer.coding else {})}
    if scheme_of(format).scale_rule == "micro":
        small["scales"] = to_bytes(format, layer.scales)
    if layer.zeros is not None and not format.symmetric:
        small["zeros"] = layer.zeros
    small |= {name: getattr(layer, name) for name in _OPTIONAL if getattr(layer, name) is not None}
    return {"header": _header(format, [n, k], device), "codes": stream} | {
        name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in small.items()
    }


def save_experts(count: int, layer_for: Callable[[int], PlainWeight]) -> dict[str, torch.Tensor]:
    stack = stacking.Stack(count)
    for expert in range(count):
        stack.add(save(layer_for(expert)))
    state = stack.tensors
    format, shape = _read_header(state)
    return state | {"header": _header(format, [len(state["codes"]), *shape], state["header"].device)}


def split_experts(state: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """The state of each expert, if there are any."""
    format, shape = _read_header(state)
    if len(shape) == 2:
        return []
    for name in state.keys() & set(stacking.OWN):
        if getattr(state[name], "shape", ())[:1] != (shape[0],):
            raise ArgumentError(f"state[{name!r}] must be a tensor with a first dimension of E = {shape[0]}")
    header = {"header": _header(format, shape[1:], state["header"].device)}
    return [stacking.of_expert(state, expert) | header for expert in range(shape[0])]


def load(state: Mapping[str, torch.Tensor]) -> PlainWeight:
    format, (n, k) = _read_header(state)
    expected = _entries(format, n, k, state)
    if state.keys() != {"header", *expected}:
        raise ArgumentError(f"state of {format} must hold {['header', *expected]}; got {list(state)}")
    state = {
        name: checked_tensor(f"state[{name!r}]", state[name], [dtype], shape)
        for name, (dtype, shape) in expected.items()
    }

    codes = state["codes"].new_empty((n, k))
    for rows in row_chunks(n, k):
        codes[rows] = from_bit_stream(state["codes"][rows], format.bits, k)
    codes = codes.view(code_dtype(format))
    if codes.dtype == torch.int8:  # extend the sign
        codes = codes << (8 - format.bits) >> (8 - format.bits)
    coding = {}
    if "codebooks" in state:
        coding = {field.name: state[field.name] for field in fields(Coding)}
        coding["codebook"], coding["activation_codebook"] = coding.pop("codebooks")
        coding["step"], coding["activation_step"] = coding.pop("steps")
    optional = {name: state.get(name) for name in _OPTIONAL}
    scales = state["scales"] if state["scales"].is_floating_point() else from_bytes(format, state["scales"])
    layer = checked_layer(format, codes, scales, state.get("zeros"), **optional, **coding)
    return with_fitting_scale_bits(layer, fixed=True)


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


def _entries(
    format: Format, n: int, k: int, state: Mapping[str, torch.Tensor]
) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    scheme = scheme_of(format)
    scale_type = torch.uint8 if scheme.scale_rule == "micro" else torch.float32
    entries = {
        "codes": (torch.uint8, (n, ceil_div(k * format.bits, 8))),
        "scales": (scale_type, scales_shape(format, n, k)),
    }
    if "g_idx" in state:  # which allows any number of groups
        entries["g_idx"] = (torch.int32, (k,))
        entries["scales"] = (scale_type, (n, *getattr(state.get("scales"), "shape", ())[-1:]))
    if "input_scale" in state:
        entries["input_scale"] = (torch.float32, (1,))
    if scheme.decoder == "table":
        entries["levels"] = (torch.float32, (16,))
    if format.scheme == "nvfp4":
        entries["global_scale"] = (torch.float32, (n,))
    if scheme.zero_points and not format.symmetric:
        entries["zeros"] = (torch.int16, entries["scales"][1])
    if scheme.decoder == "codebook":
        entries["codebooks"] = (torch.int8, (2, 16))
        entries["steps"] = (torch.float32, (2,))
        entries["permutation"] = (torch.int32, (k,))
        entries["signs"] = (torch.int8, (k,))
        entries["boundaries"] = (torch.float32, (15,))
    return entries
