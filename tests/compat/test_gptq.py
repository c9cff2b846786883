import pytest
import torch

import kgen
from kgen.common.bit_stream import to_bit_stream
from kgen.common.tensors import in_groups
from kgen.compat import gptq
from tests.layers import integers, normal, relative_error, vector

every_width = pytest.mark.parametrize("bits", [2, 3, 4, 8])


def run(bits, vec, *arguments):
    if vec.dtype == torch.float16:
        return getattr(gptq, f"vecquant{bits}matmul_faster")(vec, *arguments, vec.shape[-1] // 2)
    return getattr(gptq, f"vecquant{bits}matmul")(vec, *arguments)


def words(fields, bits):
    return in_groups(to_bit_stream(fields, bits), 4).flatten(1).clone().view(torch.int32)


def random_layer(bits, n, k, groupsize, device):
    """The original's mat, scales and zeros, and the float64 [K, N] matrix that they stand for."""
    codes = integers(0, 1 << bits, n, k, device=device)
    fields = integers(0, 1 << bits, -(-k // groupsize), n, device=device, seed=1)
    fields[0, 0] = (1 << bits) - 1
    scales = normal(*fields.shape, dtype=torch.float32, device=device)
    group = torch.arange(k, device=device) // groupsize
    matrix = (codes.T.double() - fields[group] - 1) * scales[group]
    return words(codes, bits).T.contiguous(), scales, words(fields, bits), matrix


@every_width
@pytest.mark.parametrize("groupsize", [128, 512])
def test_vectors(anywhere, fixtures, bits, groupsize):
    v = vector(fixtures, f"gptq{bits}_g{groupsize}", anywhere)
    run(bits, v.vec, v.mat, v.mul_before, v.scales, v.zeros, groupsize)
    assert relative_error(v.mul_before, v.mul_after) < 1e-5


@pytest.mark.parametrize(
    ("bits", "dtype", "m", "n", "k", "groupsize"),
    [
        (2, torch.float16, 5, 70, 300, 32),
        (3, torch.float16, 1, 43, 1100, 256),
        (4, torch.float16, 70, 24, 192, 64),
        (3, torch.float32, 2, 33, 45, 45),
        (3, torch.float16, 40, 24, 600, 32),  # so many scales to a block that only the smallest tile fits
        (8, torch.float32, 30, 9, 400, 96),
    ],
)
def test_ragged_shapes_and_other_group_sizes(anywhere, bits, dtype, m, n, k, groupsize):
    mat, scales, zeros, matrix = random_layer(bits, n, k, groupsize, anywhere)
    vec, mul = normal(m, k, dtype=dtype, device=anywhere), torch.ones(m, n, device=anywhere)
    run(bits, vec, mat, mul, scales, zeros, groupsize)
    assert relative_error(mul, 1 + vec.double() @ matrix) < 2e-6


def test_strided_tensors_flat_scales_and_extreme_tokens(anywhere):
    mat, scales, zeros, matrix = random_layer(3, 33, 45, 45, anywhere)
    vec = normal(45, 2, 3, dtype=torch.float32, device=anywhere).permute(2, 1, 0)
    vec[0, 0] *= 1e30
    vec[1, 0] *= 1e-20
    vec[2, 1, 7] = torch.nan
    base = torch.zeros(2, 3, 66, device=anywhere)
    mul = base[..., ::2].transpose(0, 1)
    run(3, vec, mat.T.contiguous().T, mul, scales[0], zeros, -1)
    pairs = zip(mul.flatten(0, 1)[:5], (vec.double() @ matrix).flatten(0, 1))
    assert max(relative_error(*pair) for pair in pairs) < 2e-6
    assert mul[2, 1].isnan().all() and not base[..., 1::2].any()


@pytest.mark.gpu
@every_width
def test_the_originals_benchmark_shape(bits):
    mat, scales, zeros, matrix = random_layer(bits, 11008, 4096, 4096, "cuda")
    for dtype in [torch.float32, torch.float16][: 1 if bits == 8 else 2]:
        vec, mul = normal(5, 4096, dtype=dtype, device="cuda"), torch.zeros(5, 11008, device="cuda")
        run(bits, vec, mat, mul, scales[0], zeros, 4096)
        assert relative_error(mul, vec.double() @ matrix) < 1e-5


@pytest.mark.gpu
@every_width
def test_a_llama_layer_quantized_by_channel(bits):
    w = kgen.quantize(normal(11008, 4096, device="cuda") / 64, f"w{bits}a16", group_size=None)
    x = normal(5, 128, 4096, dtype=torch.float16, device="cuda")
    assert relative_error(kgen.linear(x, w), x.double() @ w.dequantize().double().T) < 1e-3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mat": torch.ones(16, 32).int()}, r"mat must have shape \[12, 32\] for 3 bits .* got \[16, 32\]"),
        ({"zeros": torch.ones(2, 4).int()}, r"zeros must have shape \[2, 3\]; got \[2, 4\]"),
        ({"scales": torch.ones(32)}, r"scales must have shape \[2, 32\]"),
        ({"vec": torch.ones(5, 128)}, "vec must be torch.float16"),
        ({"mul": torch.ones(5, 32).half()}, "mul must be torch.float32"),
        ({"mul": torch.ones(32).expand(5, 32)}, "mul must not repeat its elements"),
        ({"groupsize": 48}, "groupsize must be a positive multiple of 32"),
        ({"vec_height": 128}, "vec_height must be K / 2 = 64; got 128"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    mat, scales, zeros, _ = random_layer(3, 32, 128, 64, "cpu")
    good = {"vec": torch.ones(5, 128).half(), "mat": mat, "mul": torch.ones(5, 32), "scales": scales}
    with pytest.raises(kgen.KgenError, match=message):
        gptq.vecquant3matmul_faster(**good | {"zeros": zeros, "groupsize": 64, "vec_height": 64} | changes)


@pytest.mark.gpu
def test_a_replayed_graph_sees_a_weight_changed_in_place():
    mat, scales, zeros, matrix = random_layer(4, 256, 512, 128, "cuda")
    vec, live = normal(5, 512, dtype=torch.float32, device="cuda"), torch.zeros_like(mat)
    mul, graph = torch.zeros(5, 256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(3):  # each call takes over the scratch of the one before
            run(4, vec, live, mul, scales, zeros, 128)
    live.copy_(mat)
    graph.replay()
    assert relative_error(mul, 3 * vec.double() @ matrix) < 1e-5
