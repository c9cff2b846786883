from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kgen.common.bit_stream import to_bit_stream
from kgen.common.sizes import round_up
from kgen.common.tensors import temporaries_within
from kgen.formats import Format, weight_format
from kgen.weight import packing, saved
from tests.layers import DEFAULTS, formats, random_layer, same_layer

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def decoder_of(scheme):
    return Path(scheme.decoder).stem


def read_code(row, scheme, k):
    """One stored code, found as a kernel finds it: by segment, 32-bit word and bit."""
    if decoder_of(scheme) in ("bytes", "codebook"):
        return int.from_bytes(row, "little") >> k * scheme.bits & (1 << scheme.bits) - 1
    size = scheme.activations.operand_bytes
    block, within = divmod(k, scheme.block_k)
    field, position = divmod(within, 64 // size)
    word, slot = divmod(position, 4 // size)
    if decoder_of(scheme) == "table":
        return row[block * 64 + 4 * word + field] >> 4 * slot & 15

    def bits_at(segment, bit, count):
        start = block * scheme.block_bytes + 64 * segment + 4 * word
        return int.from_bytes(row[start : start + 4], "little") >> bit & (1 << count) - 1

    (whole, spare), segments = divmod(8 * size, scheme.bits), scheme.block_bytes // 64
    if field >= segments * whole:
        tops = sum(bits_at(i, 16 * slot + 16 - spare, spare) << i * spare for i in range(segments))
        return tops >> (field - segments * whole) * scheme.bits & (1 << scheme.bits) - 1
    segment, place = divmod(field, whole)
    return bits_at(segment, 8 * size * slot + place * scheme.bits, scheme.bits)


@pytest.mark.parametrize("format", DEFAULTS, ids=str)
def test_codes_sit_where_kernels_look_and_padding_is_zero(format):
    scheme, k = weight_format(format), 1101
    layer = random_layer(format, 2, k)
    packed = packing.pack(layer)["codes"]
    assert packed.shape == (2, scheme.row_bytes(k))
    stored = layer.codes + (1 << format.bits - 1) if decoder_of(scheme) == "signed" else layer.codes
    stored = stored % 8 * 2 + stored // 8 if decoder_of(scheme) == "e2m1" else stored
    stored = 2 * stored.abs() - (stored < 0).char() if decoder_of(scheme) == "zigzag" else stored
    row, padded = bytes(packed[1].tolist()), round_up(k, scheme.block_k)
    expected = stored[1].view(torch.uint8).tolist() + [0] * (padded - k)
    assert [read_code(row, scheme, i) for i in range(padded)] == expected


def test_group_words_hold_the_scale_and_the_zero_point():
    narrow = random_layer(Format("w4a16"), 5, 300)
    groups, powers = (packing.pack(narrow)[name] for name in ("groups", "scales"))
    assert groups.shape == (3, 8) and not groups[:, 5:].any()
    assert torch.equal((groups[:, :5] >> 8 << 8).view(torch.float32) * powers, narrow.scales.T)
    assert torch.equal(groups[:, :5] & 255, narrow.tensors["zeros"].T.int())
    wide = random_layer(Format("w8a16", scale_bits=32), 5, 300)
    groups, powers = (packing.pack(wide)[name] for name in ("groups", "scales"))
    assert groups.shape == (3, 8, 2)
    assert torch.equal(groups[:, :5, 0].view(torch.float32) * powers, wide.scales.T)
    assert torch.equal(groups[:, :5, 1], wide.tensors["zeros"].T.int())


@seeded
@given(formats, st.integers(1, 140), st.integers(1, 1100))
def test_unpack_undoes_pack(format, n, k):
    layer = random_layer(format, n, k)
    tensors = packing.pack(layer)
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in tensors.values())
    assert same_layer(packing.unpack(layer.weights, k, tensors), layer)


@seeded
@given(formats, st.integers(1, 140), st.integers(1, 300))
def test_load_undoes_save(format, n, k):
    layer = random_layer(format, n, k)
    assert same_layer(saved.load(saved.save(layer)), layer)


@seeded
@given(st.integers(1, 8), st.lists(st.integers(0, 255), min_size=1, max_size=40))
def test_saved_codes_are_a_little_endian_bit_stream(bits, values):
    codes = [value >> 8 - bits for value in values]
    stream = to_bit_stream(torch.tensor([codes], dtype=torch.uint8), bits)
    number = sum(code << i * bits for i, code in enumerate(codes))
    assert bytes(stream[0].tolist()) == number.to_bytes((len(codes) * bits + 7) // 8, "little")


@pytest.mark.parametrize("format", DEFAULTS, ids=str)
def test_chunks_and_strides_leave_the_packing_alone(format):
    layer = random_layer(format, 300, 512)
    whole = packing.pack(layer)
    transposed = layer.replaced(codes=layer.codes.T.contiguous().T)
    with temporaries_within(0):
        assert torch.equal(packing.pack(transposed)["codes"], whole["codes"])
        assert same_layer(packing.unpack(layer.weights, 512, whole), layer)
