// Checks every access: that it is in range, aligned, and clear of asynchronous work in flight.
#include "machine.h"

namespace emu {
namespace {

const char* verb(Access access) { return access == WRITE ? "write" : "read"; }
bool within(const void* p, const void* begin, size_t bytes) { return u64(p) - u64(begin) < bytes; }

void check_pointer(const void* p, size_t bytes, Access access) {
  if (within(p, self->block->shared - 4096, SHARED_LIMIT))
    check_quiet(*self->block, shared_offset(p, bytes, 1), bytes, access);
  else if (access == WRITE || !within(p, launch->image_begin, launch->image_end - launch->image_begin))
    check_global(p, bytes, access);
}

}  // namespace

void check_global(const void* p, size_t bytes, Access access, int alignment) {
  if (u64(p) % alignment) fault("misaligned global %s: %p is not a multiple of %d", verb(access), p, alignment);
  int low = 0, high = launch->tensor_count;  // finds the last tensor that starts at or before p
  while (high - low > 1) (launch->tensors[(low + high) / 2 * 2] <= u64(p) ? low : high) = (low + high) / 2;
  u64 begin = launch->tensors[2 * low], end = launch->tensors[2 * low + 1];
  if (u64(p) < begin || u64(p) > end || bytes > end - u64(p))
    fault("out-of-range global %s of %zu bytes at %p, which is byte %lld of a live tensor of %llu bytes",
          verb(access), bytes, p, static_cast<long long>(u64(p) - begin), end - begin);
  if (access == WRITE && !self->block->has_inputs) fault("global write before wait_for_inputs");
}

int shared_offset(const void* p, int bytes, int alignment) {
  long long offset = u64(p) - u64(self->block->shared);
  if (offset < 0 || bytes < 0 || offset + bytes > launch->shared_bytes)
    fault("out-of-range shared access: %d bytes at offset %lld of %d", bytes, offset, launch->shared_bytes);
  if (offset % alignment) fault("misaligned shared access: offset %lld is not a multiple of %d", offset, alignment);
  return offset;
}

void check_quiet(const Block& block, int offset, int bytes, Access access) {
  for (int chunk = offset / CHUNK; chunk * CHUNK < offset + bytes; ++chunk) {
    if (block.writers[chunk])
      fault("race: %s of shared offset %d while a copy to it is in flight", verb(access), chunk * CHUNK);
    if (access == WRITE && block.readers[chunk])
      fault("race: write of shared offset %d while a wgmma or a store may still read it", chunk * CHUNK);
  }
}

static void count_async(Block& block, int offset, int bytes, Access access, int change) {
  int* counts = (access == WRITE ? block.writers : block.readers).data() + offset / CHUNK;
  for (int i = 0; i < bytes / CHUNK; ++i) counts[i] += change;
}
void begin_async(Block& block, int offset, int bytes, Access access) {
  check_quiet(block, offset, bytes, access);
  count_async(block, offset, bytes, access, 1);
}
void end_async(Block& block, int offset, int bytes, Access access) { count_async(block, offset, bytes, access, -1); }

Block& peer(int rank) {
  if (rank < 0 || rank >= launch->cluster) fault("no rank %d in a cluster of %d", rank, launch->cluster);
  if (!cluster.blocks[rank].live) fault("signals or touches rank %d, which has exited", rank);
  return cluster.blocks[rank];
}

u8* shared_memory() { return self->block->shared; }
// As on the GPU, the block's rank is in the top byte.
u32 shared_address(const void* p) {
  return (static_cast<const u8*>(p) - self->block->shared) + SHARED_BASE + (self->block->rank << 24);
}
void wait_for_inputs() { self->block->has_inputs = true; }
void prefetch_l2(const void* p, int bytes) {
  NOTE_CALLER();
  if (bytes < 0 || bytes % CHUNK) fault("misaligned prefetch_l2: %d bytes is not a multiple of 16", bytes);
  if (bytes) check_global(p, bytes, READ, CHUNK);
}
void prefetch_line(const void* p) { NOTE_CALLER(), check_global(p, 1, READ); }

// Kernels are compiled with g++'s sanitizers but without their libraries: these take the calls.
#define ACCESS_HOOK(name, bytes, access, ...)            \
  extern "C" void name(const void* p, ##__VA_ARGS__) {   \
    if (within(p, self->stack, STACK_BYTES)) return;     \
    NOTE_CALLER();                                       \
    check_pointer(p, bytes, access);                     \
  }
#define ACCESS_HOOKS(n) ACCESS_HOOK(__tsan_read##n, n, READ) ACCESS_HOOK(__tsan_write##n, n, WRITE)
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
ACCESS_HOOK(__tsan_read_range, size, READ, size_t size)
ACCESS_HOOK(__tsan_write_range, size, WRITE, size_t size)
extern "C" void __tsan_init() {}

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void* p) {
  NOTE_CALLER();
  fault("misaligned access at %p", p);
}
extern "C" void __ubsan_handle_out_of_bounds_abort(void*, long index) {
  NOTE_CALLER();
  fault("out-of-range array index %d", int(index));
}
extern "C" void __ubsan_handle_divrem_overflow_abort() {
  NOTE_CALLER();
  fault("integer division by zero");
}

}  // namespace emu
