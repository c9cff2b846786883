"""Launches GEMMs. Callers have checked every argument."""

from __future__ import annotations

import struct
from functools import cache, lru_cache, partial

import torch

from kgen.errors import ArgumentError
from kgen.formats import MAX_M
from kgen.layer import Layer
from kgen.preparations import ExpandSpec
from kgen.render import render
from kgen.runtime import select
from kgen.runtime.arguments import Weights, aligned_rows, output_pitch, overlaps, strided
from kgen.runtime.driver import Gpu
from kgen.runtime.prepare import First
from kgen.runtime.usage import needed
from kgen.spec import MmaSpec, Spec

TORCH_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

_PARAMS = struct.Struct("72sQq24s24sQqQi28x")  # templates/gemm.cuh, after the tensor maps
_EXPAND = struct.Struct("QqQQq")
_NO_MAP = bytes(128)
_MAX_SCALE_STRIDE = 1 << 20  # a tile's block scales are addressed with 32 bits
_MAX_BLOCKS = (1 << 31) - 1


class Gemm:
    """One specialization, loaded on one card. What a launch needs of the spec is read off once."""

    def __init__(self, gpu: Gpu, spec: Spec) -> None:
        layer = spec.layer
        self.spec = spec
        self.takes_floats = select.takes_floats(spec)
        with needed(layer):
            self._launch, self._tensor_map = gpu.load(render(spec)), gpu.tensor_map
        self._n, self._out_dtype, self._grouped = layer.n, TORCH_TYPES[layer.out_dtype], layer.tokens_grouped
        self._out_alignment = spec.out_alignment
        self._operand_bytes = layer.operand_row_bytes
        self._grid = lru_cache(maxsize=256)(partial(spec.grid, sms=gpu.sm_count))
        self._boxes = None
        if not isinstance(spec, MmaSpec):
            weight_map = (
                layer.n * (layer.experts or 1),
                layer.weight_row_bytes,
                layer.weight_row_bytes,
                spec.channels,
                spec.box_bytes,
            )
            piece = (spec.piece_columns, 128) if spec.decodes else (64, 2 * spec.piece_columns)
            self._boxes = weight_map, spec.tokens // spec.pair, piece if spec.staging else None
        self._expand = None
        if layer.preparation == "expand" and not spec.fused:
            expand = ExpandSpec(layer.arch, layer.k)
            with needed(layer):
                self._expand = gpu.load(render(expand)), expand.rows

    def __call__(
        self,
        w: Weights,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None,
        out: torch.Tensor | None,
        routes: torch.Tensor | None = None,
        first: First | None = None,
    ) -> torch.Tensor:
        """`x` has at least one token. `scales` has its leading dimensions, and then any groups.

        A layer of experts takes contiguous int32 `routes`, and leaves the rows that they omit as they are.
        `first` makes the operands and their scales, if x is not those already.
        """
        *tokens, width = x.shape
        m, n = x.numel() // width, self._n
        result, out_pitch = out, None
        if out is not None and not overlaps(out, x, scales, bias, routes, *w.tensors):
            out_pitch = output_pitch(out, m, n, self._out_alignment)
        if result is None or out_pitch is None:
            # PyTorch takes a microsecond longer over a tuple of sizes, and again over a dtype.
            same, out_pitch = x.dtype is self._out_dtype, n
            result = x.new_empty(*tokens, n) if same else x.new_empty(*tokens, n, dtype=self._out_dtype)
            if out is not None and routes is not None:
                result.copy_(out)
        blocks = self._grid(m)
        if blocks > _MAX_BLOCKS:
            raise ArgumentError(f"m must fit {_MAX_BLOCKS} tiles of {self.spec.name}; got {m}")

        x, address, pitch = aligned_rows(x, m, width)
        if scales is not None and len(tokens) != 1:
            scales = scales.reshape((m, -1) if self._grouped else m)
        if scales is not None and self._grouped and scales.stride(0) > _MAX_SCALE_STRIDE:
            scales = scales.clone(memory_format=torch.contiguous_format)
        token_scales = strided(scales)
        if first or self._expand:
            expanded_bytes = m * self._operand_bytes if self._expand else 0
            scratch = x.new_empty((expanded_bytes + (m * first.token_bytes if first else 0)) // x.itemsize)
            expanded = scratch.data_ptr()
            if first:
                pitch, token_scales = first.into(address, pitch, m, expanded + expanded_bytes)
                address = expanded + expanded_bytes
            if self._expand:
                launch, rows = self._expand
                launch(-(-m // rows), 1, _EXPAND.pack(address, pitch, w.token_codebook, expanded, m))
                address, pitch = expanded, self._operand_bytes

        out_address = result.data_ptr()
        packed = _PARAMS.pack(
            w.packed,
            address,
            pitch,
            token_scales,
            strided(bias, routes is not None),
            out_address,
            out_pitch,
            0 if routes is None else routes.data_ptr(),
            m,
        )
        if self._boxes:
            (weight_map, token_box, out_box), describe = self._boxes, self._tensor_map
            packed = (
                describe(w.address, *weight_map)
                + describe(address, m, self._operand_bytes, pitch, token_box, 128)
                + (describe(out_address, m, 2 * n, 2 * out_pitch, *out_box) if out_box else _NO_MAP)
                + packed
            )
        self._launch(blocks, 1, packed)
        return result if out is None or result is out else out.copy_(result)


loaded = cache(Gemm)


class Plan:
    """A layer on one card: finds the GEMM for each M."""

    def __init__(self, gpu: Gpu, layer: Layer) -> None:
        self.gpu, self.layer = gpu, layer
        self.gemm = lru_cache(maxsize=256)(self._gemm)

    def _gemm(self, m: int, floats: bool) -> Gemm:
        if m > MAX_M:
            raise ArgumentError(f"x must have at most {MAX_M} tokens; got {m}")
        return loaded(self.gpu, select.menu(self.layer, floats).choose(m, self.gpu.sm_count))

    def multiply(
        self,
        w: Weights,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        bias: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The product for any number of tokens that need no quantizing. The drop-ins enter here."""
        if m := x.numel() // x.shape[-1]:
            return self.gemm(m, False)(w, x, scales, bias, out)
        return self.empty(x, out)

    def empty(self, x: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        shape = (*x.shape[:-1], self.layer.n)
        return x.new_empty(shape, dtype=TORCH_TYPES[self.layer.out_dtype]) if out is None else out


plan = cache(Plan)
