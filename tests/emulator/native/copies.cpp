// Asynchronous copies. Each is checked when it starts, and moves its bytes only when it is awaited.
#include "machine.h"

namespace emu {
namespace {

// As EmulatedGpu.tensor_map packs it.
struct Map {
  char tag[8];
  u8* address;
  long long rows, row_bytes, pitch, box_rows, box_bytes, fills_rows;
};

struct Box {
  Map map;
  int column, row, offset, bytes;

  Box(const void* encoded, int column, int row, const void* shared, Access access) : column(column), row(row) {
    if (u64(encoded) - u64(self->stack) >= STACK_BYTES) check_global(encoded, 128, READ, 64);
    memcpy(&map, encoded, sizeof map);
    if (memcmp(map.tag, "kgen map", 8)) fault("not a tensor map");
    if (column % CHUNK) fault("misaligned box: column %d is not a multiple of 16", column);
    if (access == WRITE && (column < 0 || row < 0)) fault("a stored box cannot start at (%d, %d)", column, row);
    if (access == READ && !map.fills_rows && row + map.box_rows > map.rows) fault("a box passes the last row");
    bytes = map.box_rows * map.box_bytes;
    offset = shared_offset(shared, bytes, 128);
    check_global(map.address, (map.rows - 1) * map.pitch + map.row_bytes, access);
  }

  // Visits each chunk with its shared offset, its global address and how many of its bytes the tensor has.
  template <class Visit> void for_each_chunk(Visit visit) const {
    for (int i = 0; i < bytes; i += CHUNK) {
      long long r = row + i / map.box_bytes, c = column + i % map.box_bytes;
      bool inside = r >= 0 && r < map.rows && c >= 0 && c < map.row_bytes;
      visit(swizzled(offset + i, map.box_bytes), map.address + r * map.pitch + c,
            inside ? std::min<long long>(CHUNK, map.row_bytes - c) : 0);
    }
  }
};

void fill_chunk(u8* to, const void* from, int bytes) {
  memset(to, 0, CHUNK);
  if (bytes) memcpy(to, from, bytes);
}

template <class Move> void start_transfer(Block& block, int offset, int bytes, void* barrier, Move move) {
  MBarrier& b = mbarrier(block, barrier);
  begin_async(block, offset, bytes, WRITE);
  b.transfers.push_back([=, &block, &b] {
    move(block.shared);
    end_async(block, offset, bytes, WRITE);
    complete_bytes(b, bytes);
  });
}

}  // namespace

void copy_async(void* to, const void* from, bool inside) {
  NOTE_CALLER();
  if (inside) check_global(from, CHUNK, READ, CHUNK);
  int offset = shared_offset(to, CHUNK, CHUNK);
  Block& block = *self->block;
  begin_async(block, offset, CHUNK, WRITE);
  self->copies.open.push_back([=, &block] {
    fill_chunk(block.shared + offset, from, inside * CHUNK);
    end_async(block, offset, CHUNK, WRITE);
  });
}
void copy_word_async(void* to, const void* from) {
  NOTE_CALLER();
  check_global(from, 4, READ, 4);
  int offset = shared_offset(to, 4, 4);
  Block& block = *self->block;
  self->copies.open.push_back([=, &block] { memcpy(block.shared + offset, from, 4); });
}
void arrive_after_copies(void* barrier) {
  NOTE_CALLER();
  MBarrier& b = mbarrier(*self->block, barrier);
  b.transfers.push_back([&b, copies = self->copies.open] {
    for (auto& land : copies) land();
    count_arrival(b);
  });
  self->copies.open.clear();
}
void commit_copies() { self->copies.commit(); }
void wait_for_copies(int pending) { self->copies.finish_all_but(pending); }

void load_box(void* to, const void* map, int column, int row, void* barrier, u32 ranks) {
  NOTE_CALLER();
  Box box(map, column, row, to, READ);
  for (; ranks; ranks &= ranks - 1)
    start_transfer(peer(__builtin_ctz(ranks)), box.offset, box.bytes, barrier, [box](u8* shared) {
      box.for_each_chunk([=](int offset, u8* global, int bytes) { fill_chunk(shared + offset, global, bytes); });
    });
}

void load_bytes(void* to, const void* from, int bytes, void* barrier) {
  NOTE_CALLER();
  if (bytes <= 0 || bytes % CHUNK) fault("misaligned load_bytes: %d bytes is not a positive multiple of 16", bytes);
  check_global(from, bytes, READ, CHUNK);
  int offset = shared_offset(to, bytes, CHUNK);
  start_transfer(*self->block, offset, bytes, barrier, [=](u8* shared) { memcpy(shared + offset, from, bytes); });
}

void load_from(int rank, const void* from, void* chunk) {
  NOTE_CALLER();
  int offset = shared_offset(from, CHUNK, CHUNK);
  check_quiet(peer(rank), offset, CHUNK, READ);
  memcpy(chunk, peer(rank).shared + offset, CHUNK);
}

void store_box(const void* map, int column, int row, const void* from) {
  NOTE_CALLER();
  Box box(map, column, row, from, WRITE);
  Block& block = *self->block;
  begin_async(block, box.offset, box.bytes, READ);
  self->stores.open.push_back([box, &block] {
    box.for_each_chunk([&](int offset, u8* global, int bytes) { std::copy_n(block.shared + offset, bytes, global); });
    end_async(block, box.offset, box.bytes, READ);
  });
}
void commit_stores() { self->stores.commit(); }

// The other warps get a turn first, in case one of them reuses the buffer without waiting for this one.
void wait_for_store_reads() {
  if (!self->stores.empty())
    for (Warp& warp : self->block->warps)
      if (warp.ready) give_way_to(warp);
  self->stores.finish_all_but(0);
}

}  // namespace emu
