"""The block in docs/fused.md, as it is written there."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import kgen
from tests.layers import normal, relative_error

PAGE = Path(__file__).parents[2] / "docs" / "fused.md"
HIDDEN, INNER = 128, 192


@pytest.mark.parametrize(
    ("scheme", "tolerance"), [("w4a16", 0.01), ("w8a8", 0.03), ("fp8", 0.1), ("w4a4", 0.3)]
)
def test_it_gives_what_float64_does(device, scheme, tolerance):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1], names)
    shapes = (3 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)
    weights = [kgen.quantize(normal(n, k, seed=n + k) / k**0.5, scheme).to(device) for n, k in shapes]
    (x, residual), gains = normal(2, 5, HIDDEN, device=device), 1 + normal(2, HIDDEN, device=device) / 4

    def attention(qkv):
        return F.scaled_dot_product_attention(*qkv.chunk(3, -1))

    y, carried = names["block"](x, residual, attention, gains, *weights)

    qkv, o, gate_up, down = (w.dequantize().double().T for w in weights)
    total = x.double() + residual
    total = total + attention(F.rms_norm(total, [HIDDEN], gains[0].double(), 1e-5) @ qkv) @ o
    gate, up = (F.rms_norm(total, [HIDDEN], gains[1].double(), 1e-5) @ gate_up).chunk(2, -1)
    assert relative_error(carried, total) < tolerance
    assert relative_error(y, F.silu(gate) * up @ down) < tolerance
    assert y.dtype == carried.dtype == torch.bfloat16
