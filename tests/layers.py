"""Formats and random unpacked layers for the tests of the PyTorch side."""

from dataclasses import replace
from types import SimpleNamespace

import torch
from hypothesis import strategies as st
from safetensors import safe_open

from kgen import Weight
from kgen.formats import SCHEMES, Format, as_format, scheme_of
from kgen.formats.plain import PlainWeight, code_dtype, scales_shape
from kgen.quant import reference
from kgen.quant.coding import checked_coding

DEFAULTS = [Format(scheme) for scheme in SCHEMES]
FORMATS = [
    *DEFAULTS,
    Format("w4a4", block_size=1),
    Format("w2a16", group_size=32, symmetric=True),
    Format("w3a16", group_size=64, scale_bits=32),
    Format("w4a16", group_size=None),
    Format("w8a16", group_size=32, scale_bits=32),
    Format("nf4", group_size=32),
    Format("fp8", weight_scale="row", activation_scale="token"),
    Format("fp8", weight_scale="tensor", ue8m0=True),
]
formats = st.sampled_from(FORMATS)


def random_layer(format, n, k, seed=0):
    """Every code and zero point occurs, and no two scales are alike."""
    generator = torch.Generator().manual_seed(seed)
    dtype, count = code_dtype(format), 1 << format.bits
    codes = torch.randint(count, (n, k), generator=generator)
    if dtype == torch.int8:
        codes -= count // 2
    if dtype.is_floating_point:
        codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).to(torch.uint8).view(dtype)
    shape = scales_shape(format, n, k)
    scales = (torch.rand(shape, generator=generator) + 0.5) / count
    zeros = coding = None
    if scheme_of(format).zero_points:
        most = count if format.scale_bits == 32 else min(count, 255)
        zeros = torch.randint(most + 1, shape, generator=generator, dtype=torch.int16)
        zeros = zeros.fill_(count // 2) if format.symmetric else zeros
        scales = scales if format.scale_bits == 32 else scales.half().float()
    if format.scheme == "w4a4":
        coding = checked_coding(format, k, codes.device)
    layer = PlainWeight(format, codes.to(dtype), scales, zeros, coding)
    if format.scheme == "mxfp4":
        return replace(layer, scales=torch.randint(-9, -3, shape, generator=generator).float().exp2())
    if format.scheme == "nvfp4":
        stored = torch.randint(127, shape, generator=generator, dtype=torch.uint8).view(torch.float8_e4m3fn)
        return replace(
            layer, scales=stored.float(), global_scale=torch.rand(n, generator=generator) * 99 + 2000
        )
    scheme = scheme_of(format)
    return replace(layer, levels=torch.tensor(scheme.levels)) if scheme.decoder == "table" else layer


def same_layer(a, b):
    def parts(layer):
        coding = list(vars(layer.coding).values()) if layer.coding else []
        optional = layer.zeros, layer.g_idx, layer.input_scale, layer.levels, layer.global_scale
        return [
            layer.codes.view(torch.uint8),
            layer.scales,
            *(part for part in optional if part is not None),
            *coding,
        ]

    pairs = zip(parts(a), parts(b), strict=True)
    same_tensors = all(x.dtype == y.dtype and torch.equal(x.cpu(), y.cpu()) for x, y in pairs)
    return a.format == b.format and a.codes.dtype == b.codes.dtype and same_tensors


def relative_error(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def vector(fixtures, case, device="cpu"):
    """One recorded case of an original kernel, with its tensors as attributes."""
    with safe_open(fixtures / "vectors/kernels.safetensors", "pt") as file:
        keys = [key for key in list(file.keys()) if key.startswith(f"{case}.")]
        return SimpleNamespace(**{key.split(".")[1]: file.get_tensor(key).to(device) for key in keys})


def normal(*shape, device="cpu", dtype=torch.bfloat16, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device, dtype=dtype)


def random_weight(format, n, k, device, **options):
    return Weight._from_plain(random_layer(as_format(format, **options), n, k)).to(device)


def assert_matches_reference(y, x, w, bias=None):
    """Integer schemes give the reference's bits. The rest sum in another order, or break ties otherwise."""
    expected = reference.linear(x, w._plain(), bias, y.dtype)
    assert y.shape == expected.shape
    if scheme_of(w.format).activation == "int8":
        assert torch.equal(y, expected)
    else:
        errors = (y.float() - expected.float()).abs()
        assert errors.max() <= 0.02 * expected.float().abs().max() and relative_error(y, expected) < 0.006


def integers(least, end, *shape, device="cpu", seed=0):
    """int8 if any can be negative, and otherwise uint8."""
    dtype, generator = torch.int8 if least < 0 else torch.uint8, torch.Generator(device).manual_seed(seed)
    return torch.randint(least, end, shape, generator=generator, device=device, dtype=dtype)
