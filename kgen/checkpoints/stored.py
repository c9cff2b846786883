"""One layer's tensors as a file holds them, each checked as it is taken."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kgen.common.bit_stream import from_words
from kgen.common.checks import FLOATS, INTEGERS, checked_tensor, refuse_capture
from kgen.common.sizes import MAX_K, MAX_N, ceil_div, checked_size
from kgen.common.tensors import check_range
from kgen.errors import ArgumentError, ArgumentTypeError
from kgen.formats import Format, weight_format
from kgen.formats.weights.bitnet import from_tiles
from kgen.formats.weights.microscaled import Mxfp4
from kgen.quant.validation import checked_plain
from kgen.weight import Weight

_TYPES = {
    "float": FLOATS,
    "e4m3": (torch.float8_e4m3fn,),
    "e8m0": (torch.uint8, torch.float8_e8m0fnu),
    "index": (torch.int32, torch.int64),
    "int32": (torch.int32,),
    "int8": (torch.int8,),
    "uint8": (torch.uint8,),
    "any": (*FLOATS, *INTEGERS),
}


class Stored:
    def __init__(self, tensors: object, shape: object = None) -> None:
        if not isinstance(tensors, Mapping):
            raise ArgumentTypeError(f"tensors must be a dict of tensors; got {type(tensors).__name__}")
        self._tensors, self._taken = tensors, set[str]()
        self._device: torch.device | None = None
        self.shape: tuple[int, int] | None = None  # what the caller expects
        if shape is not None:
            if not isinstance(shape, Sequence) or len(shape) != 2:
                raise ArgumentTypeError(f"shape must be (N, K); got {shape!r}")
            self.shape = checked_size("N", shape[0], 1, MAX_N), checked_size("K", shape[1], 1, MAX_K)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dims(self, name: str) -> int:
        return int(getattr(self._tensors.get(name), "ndim", 0))

    def holds(self, name: str, kind: str) -> bool:
        return getattr(self._tensors.get(name), "dtype", None) in _TYPES[kind]

    @property
    def unquantized(self) -> bool:
        return self.holds("weight", "float") and self._tensors.keys() <= {"weight", "bias"}

    def take(self, name: str, kind: str, *shape: int | None) -> torch.Tensor:
        """The tensor, of one of `kind`'s types. None in `shape` stands for any size but 0."""
        tensor = self._typed(name, kind)
        if tensor.dim() != len(shape) or any(
            size != (wanted or size or 1) for size, wanted in zip(tensor.shape, shape)
        ):
            sizes = ", ".join(str(size or "any") for size in shape)
            raise ArgumentError(
                f"{name} must have shape [{sizes}], to agree with the config and the other tensors; "
                f"got {list(tensor.shape)}"
            )
        return tensor

    def take_squeezed(self, name: str, kind: str, *shape: int) -> torch.Tensor:
        """As `take`, but for axes of one, which each writer places in its own way."""
        tensor = self._typed(name, kind)
        if list(tensor.squeeze().shape) == [size for size in shape if size != 1]:
            return tensor.reshape(shape)
        return self.take(name, kind, *shape)

    def first_of(self, *names: str) -> str:
        """The one that is here, of a tensor's names, or else the usual one."""
        return next((name for name in names if name in self), names[0])

    def pass_over(self, name: str, kind: str = "float") -> None:
        """A scalar that changes no value, and need not be here."""
        if name in self:
            self.scalar(name, kind)

    def input_scale(self, static: bool, name: str = "input_scale") -> torch.Tensor | None:
        if static and "input_zero_point" in self and self.scalar("input_zero_point", "int8").any():
            raise ArgumentError(
                "input_zero_point must be zero, since the config says that inputs are symmetric"
            )
        return self.scalar(name) if static else None

    def take_bytes(self, name: str, count: int) -> torch.Tensor:
        """A tensor whose shape and type only hold its bytes."""
        found = self._typed(name, "any").flatten().contiguous().view(torch.uint8)
        if len(found) != count:
            raise ArgumentError(f"{name} must hold {count} bytes, to agree with its shape; got {len(found)}")
        return found

    def scalar(self, name: str, kind: str = "float") -> torch.Tensor:
        tensor = self._typed(name, kind)
        if tensor.numel() != 1:
            raise ArgumentError(f"{name} must hold one value; got shape {list(tensor.shape)}")
        return tensor.reshape(1)

    def sizes(self, name: str, count: int) -> list[int]:
        """A recorded shape. Writers keep it on the CPU, wherever the rest is."""
        return checked_tensor(name, self._found(name), _TYPES["index"], (count,)).tolist()

    def _found(self, name: str) -> object:
        if name not in self._tensors:
            raise ArgumentError(
                f"tensors must hold {name!r}, with no prefix; got {list(self._tensors)!s:.300}"
            )
        self._taken.add(name)
        return self._tensors[name]

    def _typed(self, name: str, kind: str) -> torch.Tensor:
        tensor = checked_tensor(name, self._found(name), _TYPES[kind], device=self._device)
        if self._device is None:
            self._device = tensor.device
            refuse_capture("reading a checkpoint", tensor.device)
        return tensor.detach()

    def check_all_taken(self) -> None:
        """A tensor that nothing read may change what the others mean."""
        if left := [name for name in self._tensors if name not in self._taken]:
            raise ArgumentError(f"the config gives no meaning to the tensors {left!s:.300}")

    def groups_in_order(self, k: int, group_size: int | None) -> torch.Tensor:
        return torch.arange(k, device=self._device) // (group_size or k)

    def group_index(self, name: str, k: int, group_size: int | None, scattered: bool) -> torch.Tensor:
        """Each column's group: from the tensor `name`, which only a file with scattered groups needs."""
        size, in_order = group_size or k, self.groups_in_order(k, group_size)
        if not scattered and name not in self:
            return in_order
        index = self.take(name, "index", k)
        if not scattered and (index == -1).all():  # compressed-tensors' placeholder
            return in_order
        check_range(name, index, 0, ceil_div(k, size) - 1)
        if not scattered and (index != in_order).any():
            raise ArgumentError(f"{name} is not k // {size}, but the config says that there is no act-order")
        if len(index.unique()) != ceil_div(k, size):
            raise ArgumentError(
                f"{name} must use each of the {ceil_div(k, size)} groups; some have no column"
            )
        return index

    # For the formats' modules, which import no torch.
    fields = staticmethod(from_words)
    stack = staticmethod(Weight.stack)
    from_tiles = staticmethod(from_tiles)
    powers_of_two = staticmethod(Mxfp4.from_bytes)

    def weight(
        self,
        format: Format,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        **more: Any,
    ) -> Weight:
        """As `Weight.from_codes`, but scales that are wider than the config led us to expect are kept."""
        if self.shape and codes.shape != self.shape:
            raise ArgumentError(f"the weight must have shape {list(self.shape)}; got {list(codes.shape)}")
        if not weight_format(format).activations.quantized:
            more["input_scale"] = None  # it is for the narrower tokens that the file asked for
        return Weight._from_plain(checked_plain(format, codes, {"scales": scales, "zeros": zeros, **more}))

    def integers(
        self,
        format: Format,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        g_idx: torch.Tensor | None,
        input_scale: torch.Tensor | None = None,
    ) -> Weight:
        """From unsigned codes and zero points. Those of a symmetric format must have been checked."""
        if weight_format(format).activations.quantized:  # such formats take signed ones
            middle = 1 << (format.bits - 1)
            codes = (codes - middle).char()
            zeros = None if zeros is None or format.options.get("symmetric", True) else zeros.short() - middle
            g_idx = g_idx if format.options.get("group_size") else None
        return self.weight(format, codes, scales, zeros, g_idx=g_idx, input_scale=input_scale)
