"""Codes of up to eight bits as a stream along each row, lowest bit first, as files hold them."""

from __future__ import annotations

import torch

from kgen.common.sizes import ceil_div
from kgen.common.tensors import in_groups


def to_bit_stream(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [rows, K] to uint8 [rows, ceil(K * bits / 8)]."""
    eights = in_groups(codes & ((1 << bits) - 1), 8)  # eight codes fill `bits` bytes
    stream = eights.new_zeros((*eights.shape[:-1], bits))
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        stream[..., byte] |= eights[..., i] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= eights[..., i] >> (8 - shift)
    return stream.flatten(1)[:, : ceil_div(codes.shape[1] * bits, 8)]


def from_bit_stream(stream: torch.Tensor, bits: int, k: int) -> torch.Tensor:
    runs = in_groups(stream, bits)
    eights = runs.new_empty((*runs.shape[:-1], 8))
    for i in range(8):
        byte, shift = divmod(i * bits, 8)
        eights[..., i] = runs[..., byte] >> shift
        if shift + bits > 8:
            eights[..., i] |= runs[..., byte + 1] << (8 - shift)
    return eights.flatten(1)[:, :k] & ((1 << bits) - 1)


def from_words(words: torch.Tensor, bits: int, k: int) -> torch.Tensor:
    """uint8 [rows, K], from a stream in little-endian integers of any width, with any strides."""
    # Not `contiguous`, which keeps the stride of a dimension of one, and `view` refuses that.
    return from_bit_stream(words.clone(memory_format=torch.contiguous_format).view(torch.uint8), bits, k)
