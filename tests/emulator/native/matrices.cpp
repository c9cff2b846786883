// ldmatrix, stmatrix and the tensor cores. In a fragment, lane 4 g + t holds part t of row g.
#include <array>

#include "machine.h"

namespace emu {
namespace {

constexpr int STEP_BYTES = 32;  // of K, in one instruction
constexpr int MAX_COLUMNS = 256;

// One warp's share of an instruction. Doubles hold its sums exactly, unless exponents lie very far apart.
struct Product {
  Type type;
  double a[16][STEP_BYTES], b[STEP_BYTES][MAX_COLUMNS];

  int width() const { return type == F16 || type == BF16 ? 2 : 1; }

  // Decodes `count` bytes, which start at byte `first` of K, into every `stride`th double.
  void unpack(double* to, int stride, int first, const void* from, int count) const {
    static const std::vector<float> values[] = {table(I8), table(E4M3), table(F16), table(BF16)};
    const float* value = values[type].data();
    const u8* bytes = static_cast<const u8*>(from);
    if (width() == 1)
      for (int i = 0; i < count; ++i) to[(first + i) * stride] = value[bytes[i]];
    else
      for (int i = 0; i < count; i += 2) to[(first + i) / 2 * stride] = value[bytes[i] | bytes[i + 1] << 8];
  }
  static std::vector<float> table(Type type) {
    std::vector<float> values(type == I8 || type == E4M3 ? 1 << 8 : 1 << 16);
    for (u32 bits = 0; bits < values.size(); ++bits) values[bits] = decode(type, bits);
    return values;
  }

  void set_a_fragment(int lane, const void* registers) {
    for (int r = 0; r < 4; ++r)
      unpack(a[lane / 4 + r % 2 * 8], 1, r / 2 * 16 + lane % 4 * 4, static_cast<const u32*>(registers) + r, 4);
  }

  void add_to(const Operands* lanes, int columns, bool accumulate) const {
    for (int row = 0, depth = STEP_BYTES / width(); row < 16; ++row)
      for (int first = 0; first < columns; first += 8) {
        // As on the tensor cores, the order of the products within one instruction must not show.
        typedef double Two __attribute__((vector_size(16), aligned(8), may_alias));
        Two sums[4] = {};
        for (int k = 0; k < depth; ++k)
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) sums[i] += a[row][k] * reinterpret_cast<const Two*>(b[k] + first)[i];
        for (int j = 0; j < 8; ++j) {
          void* d = lanes[row % 8 * 4 + j / 2].out;
          int i = first / 2 + row / 8 * 2 + j % 2;
          float sum = sums[j / 2][j % 2];
          if (type == I8) static_cast<u32*>(d)[i] = (accumulate ? static_cast<u32*>(d)[i] : 0) + int(sum);
          else static_cast<float*>(d)[i] = (accumulate ? static_cast<float*>(d)[i] : 0) + sum;
        }
      }
  }
} product;

// The rows of a K-major swizzled tile that a descriptor names.
struct Tile {
  int start, group_stride, width, first_row, rows;

  Tile(u64 descriptor, int first_row, int rows) : first_row(first_row), rows(rows) {
    if (!(descriptor >> 62) || descriptor >> 49 & 7)
      fault("descriptor %016llx: only swizzled tiles with no base offset are emulated", descriptor);
    start = (descriptor & 0x3FFF) * 16 - SHARED_BASE;
    group_stride = (descriptor >> 32 & 0x3FFF) * 16;
    width = 256 >> (descriptor >> 62);
    if (start % STEP_BYTES || start % (8 * width) >= width)
      fault("misaligned descriptor: offset %d is not in the first row of a swizzle pattern", start);
  }
  template <class Visit> void for_each_chunk(Visit visit) const {
    for (int r = first_row; r < first_row + rows; ++r)
      for (int k : {0, CHUNK})
        visit(r - first_row, k, swizzled(start + r / 8 * group_stride + r % 8 * width + k, width));
  }
  void begin_reading(Block& block) const {
    for_each_chunk([&](int, int, int offset) {
      begin_async(block, shared_offset(block.shared + offset, CHUNK, CHUNK), CHUNK, READ);
    });
  }
  void read(Block& block, double* to, int row_stride, int k_stride) const {
    for_each_chunk([&](int row, int k, int offset) {
      product.unpack(to + row * row_stride, k_stride, k, block.shared + offset, CHUNK);
      end_async(block, offset, CHUNK, READ);
    });
  }
};

void require_all_lanes(const Warp& warp) {
  if (warp.live < 32) fault("%s needs all 32 lanes, and some have exited", warp.instruction);
}

// Copies four matrices between the lanes' registers (`out`) and the rows that they point at (`in`).
void move_matrices(Warp& warp, Access access, bool transposed) {
  require_all_lanes(warp);
  for (int lane = 0; lane < 32; ++lane) {
    int offset = shared_offset(warp.operands[lane].in, CHUNK, CHUNK), matrix = lane / 8, row = lane % 8;
    check_quiet(*self->block, offset, CHUNK, access);
    for (int column = 0; column < 8; ++column) {
      int g = transposed ? column : row, element = transposed ? row : column;
      u8* held = static_cast<u8*>(warp.operands[4 * g + element / 2].out) + 4 * matrix + element % 2 * 2;
      u8* stored = self->block->shared + offset + 2 * column;
      access == WRITE ? memcpy(stored, held, 2) : memcpy(held, stored, 2);
    }
  }
}

struct WgmmaShape { Type type; int columns; bool accumulate; } issued;  // by the lane that converges last

void start_wgmma(Warp& warp) {
  require_all_lanes(warp);
  if (self->index / 128 * 128 + 128 > launch->threads) fault("wgmma needs a whole warpgroup");
  std::array<Operands, 32> lanes;
  std::array<u32[4], 32> a_at_start{};
  for (int lane = 0; lane < 32; ++lane) {
    lanes[lane] = warp.operands[lane];
    if (lanes[lane].a != lanes[0].a || lanes[lane].b != lanes[0].b) fault("lanes disagree on a wgmma descriptor");
    if (lanes[lane].in) memcpy(a_at_start[lane], lanes[lane].in, 16);
  }
  Block& block = *self->block;
  bool in_registers = lanes[0].in;
  Tile b(lanes[0].b, 0, issued.columns), a = in_registers ? b : Tile(lanes[0].a, self->index / 32 % 4 * 16, 16);
  b.begin_reading(block);
  if (!in_registers) a.begin_reading(block);
  warp.wgmmas.open.push_back([=, &warp, &block, shape = issued, pc = self->pc] {
    product.type = shape.type;
    b.read(block, product.b[0], 1, MAX_COLUMNS);
    if (!in_registers) a.read(block, product.a[0], STEP_BYTES, 1);
    for (int lane = 0; lane < 32 && in_registers; ++lane) {
      if (memcmp(a_at_start[lane], lanes[lane].in, 16)) {
        self = warp.lanes[lane], self->pc = pc;
        fault("race: the A registers of this wgmma were overwritten while it was in flight");
      }
      product.set_a_fragment(lane, lanes[lane].in);
    }
    product.add_to(lanes.data(), shape.columns, shape.accumulate);
  });
}

}  // namespace

void load_matrices(u32* d, const void* row) {
  NOTE_CALLER();
  converge("load_matrices", {d, row}, [](Warp& warp) { move_matrices(warp, READ, false); });
}

void store_matrices(void* row, const u32* a, bool transposed) {
  NOTE_CALLER();
  converge("store_matrices", {const_cast<u32*>(a), row, transposed},
           [](Warp& warp) { move_matrices(warp, WRITE, warp.operands[0].a); });
}

void mma(Type type, void* d, const u32* a, u32 b0, u32 b1) {
  NOTE_CALLER();
  converge("mma", {d, a, type, b0 | u64(b1) << 32}, [](Warp& warp) {
    require_all_lanes(warp);
    product.type = Type(warp.operands[0].a);
    for (int lane = 0; lane < 32; ++lane) {
      product.set_a_fragment(lane, warp.operands[lane].in);
      for (int r : {0, 1}) {
        u32 word = warp.operands[lane].b >> 32 * r;
        product.unpack(product.b[0] + lane / 4, MAX_COLUMNS, 16 * r + lane % 4 * 4, &word, 4);
      }
    }
    product.add_to(warp.operands, 8, true);
  });
}

void wgmma(Type type, int columns, void* d, const u32* a_registers, u64 a, u64 b, bool accumulate) {
  NOTE_CALLER();
  if (columns > MAX_COLUMNS || columns % (type == I8 && columns > 32 ? 16 : 8))
    fault("no wgmma of this type has %d columns", columns);
  issued = {type, columns, accumulate};
  converge("wgmma", {d, a_registers, a, b}, start_wgmma);
}

void wgmma_fence() { NOTE_CALLER(), converge("wgmma_fence"); }
void wgmma_commit() { NOTE_CALLER(), converge("wgmma_commit", {}, [](Warp& warp) { warp.wgmmas.commit(); }); }
void wgmma_wait(int pending) {
  NOTE_CALLER();
  converge("wgmma_wait");
  Warp& warp = *self->warp;
  warp.wgmmas_allowed = pending;
  if (int(warp.wgmmas.committed.size()) > pending) sleep(warp.wgmma_sleepers, "wgmma_wait");
}

// The four warps finish together, so any one of them may release a buffer for all.
void finish_wgmmas(Block& block, int warpgroup) {
  for (int w = 4 * warpgroup; w < std::min<int>(4 * warpgroup + 4, block.warps.size()); ++w) {
    Warp& warp = block.warps[w];
    if (!warp.wgmma_sleepers.empty()) warp.wgmmas.finish_all_but(warp.wgmmas_allowed);
    wake(warp.wgmma_sleepers);
  }
}

}  // namespace emu
