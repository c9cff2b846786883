"""Formats and random unpacked layers for the tests of the PyTorch side."""

from types import SimpleNamespace

import torch
from hypothesis import strategies as st
from safetensors import safe_open

from kgen import Weight
from kgen.formats import Format, weight_format
from kgen.formats.format import as_format
from kgen.formats.registry import SCHEMES
from kgen.quant import reference
from kgen.quant.plain import PlainWeight

DEFAULTS = [Format(scheme) for scheme in SCHEMES]
# Each class of format. These two share a scheme's name with another.
KINDS = [*DEFAULTS, Format("w4a8", group_size=128), Format("mxfp4", activations="fp8")]
FORMATS = [
    *KINDS,
    Format("w4a4", block_size=1),
    Format("w2a16", group_size=32, symmetric=True),
    Format("w3a16", group_size=64, scale_bits=32),
    Format("w4a16", group_size=None),
    Format("w8a16", group_size=32, scale_bits=32),
    Format("nf4", group_size=32),
    Format("fp8", weight_scale="row", activation_scale="token"),
    Format("fp8", weight_scale="tensor", ue8m0=True),
    Format("fp8a16", weight_scale="tensor"),
    Format("w4afp8", fast_accum=True),
    Format("mxfp4", activations="fp8", fast_accum=True),
    Format("w2a8", group_size=64, symmetric=False, scale_bits=32),
]
formats = st.sampled_from(FORMATS)


def random_layer(format, n, k, seed=0):
    """Every code and zero point occurs, and no two scales are alike."""
    generator, weights = torch.Generator().manual_seed(seed), weight_format(format)
    dtype, count, parts = getattr(torch, weights.code_dtype), 1 << format.bits, weights.parts(n, k)
    codes = torch.randint(count, (n, k), generator=generator)
    if dtype == torch.int8:
        codes -= count // 2
    if dtype.is_floating_point:
        codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).to(torch.uint8).view(dtype)
    shape = parts["scales"].shape
    given = {"codes": codes.to(dtype), "scales": (torch.rand(shape, generator=generator) + 0.5) / count}
    if "zeros" in parts and dtype == torch.int8:
        given["zeros"] = torch.randint(-count // 2, count // 2, shape, generator=generator, dtype=torch.int16)
    elif "zeros" in parts:
        most = count if format.scale_bits == 32 else min(count, 255)
        zeros = torch.randint(most + 1, shape, generator=generator, dtype=torch.int16)
        given["zeros"] = zeros.fill_(count // 2) if format.symmetric else zeros
    if weights.grouped and format.options.get("scale_bits") == 16:
        given["scales"] = given["scales"].half().float()
    if format.scheme in ("mxfp4", "mxfp8"):
        given["scales"] = torch.randint(-9, -3, shape, generator=generator).float().exp2()
        given["scales"] /= count // 16  # or a gate of e4m3 codes overflows fp16
    if format.scheme == "nvfp4":
        stored = torch.randint(127, shape, generator=generator, dtype=torch.uint8).view(torch.float8_e4m3fn)
        given |= {"scales": stored.float(), "global_scale": torch.rand(n, generator=generator) * 99 + 2000}
    return PlainWeight(format, **weights.activations.completed(weights.completed(given)))


def same_layer(a, b):
    def same(x, y):
        x, y = (each.cpu().view(torch.uint8) if each.itemsize == 1 else each.cpu() for each in (x, y))
        return torch.equal(x, y)

    pairs = [(tensor, b.tensors.get(name)) for name, tensor in a.tensors.items()]
    alike = a.format == b.format and a.tensors.keys() == b.tensors.keys()
    return alike and all(x.dtype == y.dtype and same(x, y) for x, y in pairs)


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
    """Integer sums give the reference's bits. The rest add in another order, or break ties otherwise."""
    expected = reference.linear(x, w._plain(), bias, y.dtype)
    assert y.shape == expected.shape
    if w._weights.activations.value_dtype == "int8" and not w._weights.promoted:
        assert torch.equal(y, expected)
    else:
        errors = (y.float() - expected.float()).abs()
        assert errors.max() <= 0.02 * expected.float().abs().max() and relative_error(y, expected) < 0.006


def integers(least, end, *shape, device="cpu", seed=0):
    """int8 if any can be negative, and otherwise uint8."""
    dtype, generator = torch.int8 if least < 0 else torch.uint8, torch.Generator(device).manual_seed(seed)
    return torch.randint(least, end, shape, generator=generator, device=device, dtype=dtype)


def same_activation(a, b):
    values = torch.equal(a.values.view(torch.uint8), b.values.view(torch.uint8))
    return values and torch.equal(a.scales, b.scales) and (a.dtype, a._input_key) == (b.dtype, b._input_key)
