"""The emulator computes what the instructions compute. PyTorch is the judge."""

import pytest
import torch

from kgen.runtime.devices import CARDS
from tests.emulator import emulated
from tests.emulator.tiny import run, tiny_program

pytestmark = pytest.mark.usefixtures("emulator")

TYPES = {"i8": torch.int8, "e4m3": torch.float8_e4m3fn, "f16": torch.float16, "bf16": torch.bfloat16}


def small_integers(rows, row_bytes, name):
    """Every type holds these, and fp32 holds their sums, exactly."""
    generator = torch.Generator().manual_seed(rows)
    limit, dtype = 128 if name == "i8" else 8, TYPES[name]
    return torch.randint(-limit, limit, (rows, row_bytes // dtype.itemsize), generator=generator).to(dtype)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def test_emulated_replaces_the_cpu_and_restores_it():
    cpu = torch.device("cpu")
    with emulated("sm_80", sm_count=3) as outer:
        with emulated() as inner:
            assert CARDS[cpu] is inner
        assert CARDS[cpu] is outer and (outer.arch, outer.sm_count) == ("sm_80", 3)
    assert CARDS[cpu] is None


def test_grid_barriers_and_shuffles():
    body = """
      float sum = i + 1000 * (blockIdx.y * gridDim.x + blockIdx.x);
      for (int mask = 1; mask < 32; mask *= 2) sum += shuffle_xor(sum, mask);
      if (lane == 0) ((int*)s.a)[warp] = sum;
      if (warp == 3) return;
      sync_block();
      if (warp == 2) return;
      sync_threads(1, 64);
      int last = shuffle(((int*)s.a)[lane % 4], 3);
      if (i == 33) out[blockIdx.y * gridDim.x + blockIdx.x] = last;"""
    out = run(tiny_program(body), ints(6), blocks=(3, 2))
    assert out.tolist() == [sum(range(96, 128)) + 32000 * block for block in range(6)]


def test_the_seed_orders_the_warps():
    program = tiny_program("if (lane == 0) out[1 + out[0]++] = warp;", threads=256)
    orders = [tuple(run(program, ints(9), seed=seed)[1:].tolist()) for seed in (0, 0, 1, 2)]
    assert orders[0] == orders[1] and len(set(orders)) == 3
    assert all(sorted(order) == list(range(8)) for order in orders)


def test_bit_operations():
    body = """
      out[0] = prmt(0x83828180 - 0x00808000, 0x07060504, 0xFFFF7250);
      out[1] = prmt(0x00007F80, 0, 0x1098);
      out[2] = lop3<(0xF0 & 0xCC) | 0xAA>(0x1234, 0x0F0F, 0x6400);
      out[3] = round_to_int(2.5f), out[4] = round_to_int(-3.5f), out[5] = round_to_int(as_float(~0u));
      out[6] = as_bits(max_or_nan(1, as_float(~0u))), out[7] = max_or_nan(1, 2);"""
    assert run(tiny_program(body), ints(8)).tolist() == [
        0x07020580,
        0x7F8000FF,
        0x6604,
        2,
        -4,
        0,
        2**31 - 1,
        2,
    ]


@pytest.mark.parametrize("name", ["e4m3", "f16", "bf16"])
def test_rounding_agrees_with_torch(name):
    dtype = TYPES[name]
    # Every sign, exponent and leading fraction, with the ties and their neighbours.
    bits = (torch.arange(-(1 << 19), 1 << 19)[:, None] << 12) + torch.tensor([-1, 0, 1])
    x = bits.int().view(torch.float32).flatten()
    x = x[~x.isnan()]
    body = f"""for (int j = i; j < mode; j += THREADS) out[j] = pack<{name}>(0, as_float(in[j]));"""
    out = run(tiny_program(body), ints(len(x)), x, mode=len(x))
    expected = (x.clamp(-448, 448) if name == "e4m3" else x).to(dtype)
    assert torch.equal(
        out.view(torch.uint8).view(len(x), -1, dtype.itemsize)[:, 1].flatten(), expected.view(torch.uint8)
    )


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_paired_fma_and_widening(name):
    a, b = torch.randn(2, 128, 2, generator=torch.Generator().manual_seed(0)).to(TYPES[name])
    body = f"""
      u32 d = fma2<{name}>(in[i], other[i], in[i]);
      out[2 * i] = as_bits(to_float({name}{{u16(d)}}));
      out[2 * i + 1] = as_bits(to_float({name}{{u16(d >> 16)}}));"""
    expected = (a.double() * b.double() + a.double()).to(TYPES[name]).float()
    assert torch.equal(run(tiny_program(body), torch.zeros(128, 2), a, b), expected)


@pytest.mark.parametrize("name", TYPES)
def test_copy_async_ldmatrix_and_mma(name):
    a, b = small_integers(16, 32, name), small_integers(8, 32, name)
    body = f"""
      copy_async(s.a + 16 * i, p.in + 16 * i);
      commit_copies(), wait_for_copies<0>(), sync_warp();
      u32 a[4];
      load_matrices(a, s.a + lane % 16 * 32 + lane / 16 * 16);
      {"int" if name == "i8" else "float"} d[4] = {{1, 1, 1, 1}};
      mma<{name}>(d, a, other[lane / 4 * 8 + lane % 4], other[lane / 4 * 8 + lane % 4 + 4]);
      for (int r = 0; r < 4; ++r) out[(lane / 4 + r / 2 * 8) * 8 + lane % 4 * 2 + r % 2] = d[r];"""
    out = run(tiny_program(body, threads=32), ints(16, 8), a, b)
    assert torch.equal(out.double(), a.double() @ b.double().T + 1)


@pytest.mark.parametrize(
    ("name", "width"), [("i8", 128), ("i8", 64), ("e4m3", 128), ("f16", 64), ("bf16", 128)]
)
def test_boxes_and_wgmma(name, width):
    """A is rows 0 to 63 and B is rows 64 to 95, of which the last 7 and the end of K are out of range."""
    x = small_integers(89, width, name)
    body = f"""
      if (i == 0) {{
        init_barrier(s.full, 1), arrive_expecting(s.full, 128 * {width});
        load_box(s.a, p.map, 0, 0, s.full), load_box(s.b, p.map, 0, 64, s.full);
      }}
      sync_block(), wait(s.full, 0);
      auto describe = [](u8* tile) {{
        return u64({0x40000040 if width == 128 else 0x80000020}) << 32 | shared_address(tile) >> 4 & 0x3FFF;
      }};
      {"int" if name == "i8" else "float"} d[16];
      u32 a[4][4];
      for (int k = 0; k < {width} / 32; ++k) {{
        for (int r = 0; r < 4; ++r)
          a[k][r] = in[(16 * warp + lane / 4 + r % 2 * 8) * {width} / 4 + 8 * k + r / 2 * 4 + lane % 4];
        wgmma_fence();
        if (mode) wgmma<{name}>(d, a[k], describe(s.b) + 2 * k, k);
        else wgmma<{name}>(d, describe(s.a) + 2 * k, describe(s.b) + 2 * k, k);
      }}
      wgmma_commit(), wgmma_wait<0>();
      for (int r = 0; r < 16; ++r)
        out[(16 * warp + lane / 4 + r / 2 % 2 * 8) * 32 + r / 4 * 8 + lane % 4 * 2 + r % 2] = d[r];"""
    visible = x.view(torch.uint8)[:, :-6]
    clipped = x.double()[:, : -6 // x.itemsize]
    expected = torch.nn.functional.pad(clipped[:64] @ clipped[64:].T, (0, 7))
    for a_in_registers in (0, 1):
        out = run(tiny_program(body), ints(64, 32), x, boxes=(visible, 64, width), mode=a_in_registers)
        assert torch.equal(out.double(), expected)


@pytest.mark.parametrize("transposed", [0, 1])
def test_stmatrix_and_a_clipped_store(transposed):
    x = torch.arange(256, dtype=torch.int16).view(4, 8, 8)
    body = """
      u32 a[4] = {u32(in[lane]), u32(in[32 + lane]), u32(in[64 + lane]), u32(in[96 + lane])};
      u8* row = s.a + lane % 8 * 64 + (lane / 8 ^ lane % 8 / 2) * 16;
      mode ? store_matrices<true>(row, a) : store_matrices<false>(row, a);
      if (i == 0) store_box(p.map, 0, 0, s.a), commit_stores(), wait_for_store_reads();"""
    out, expected = torch.zeros(2, 8, 32, dtype=torch.int16)
    run(
        tiny_program(body, threads=32), out, x, boxes=(out.view(torch.uint8)[:7, :60], 8, 64), mode=transposed
    )
    expected[:7, :30] = torch.cat(list(x.mT if transposed else x), dim=1)[:7, :30]
    assert torch.equal(out, expected)


def test_multicast_and_loads_across_a_cluster():
    body = """
      const int rank = blockIdx.x;
      if (i == 0) init_barrier(s.full, 1);
      cluster_arrive(), cluster_wait();
      if (warp) return;
      if (i == 0) {
        arrive_expecting(s.full, 4 * 128 + 16);
        multicast_box(s.a + 128 * rank, p.map, 0, rank, s.full, 15);
        load_bytes(s.b + 64, p.in + 16 * rank, 16, s.full);
        wait(s.full, 0);
        *(Chunk*)s.b = {s.a[0], s.a[3 * 128 + 3 * 16], s.b[64], u32(rank)};
      }
      publish_shared(), cluster_arrive(), cluster_wait();
      if (rank == 0 && i < 4) ((Chunk*)out)[i] = load_from(i, s.b);
      cluster_arrive(), cluster_wait();"""
    x = (torch.arange(512) // 16 + 1).to(torch.uint8).view(4, 128)
    for seed in range(5):
        out = run(tiny_program(body, cluster=4), ints(4, 4), x, boxes=(x, 1, 128), seed=seed)
        assert out.tolist() == [[1, 25, rank + 1, rank] for rank in range(4)]
