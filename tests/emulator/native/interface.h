// All that a kernel's unit sees of the emulator. It includes nothing, so that kernels compile fast.
#pragma once

namespace emu {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
#define EMU_PURE __attribute__((const))

enum Type { I8, E4M3, F16, BF16 };
struct Index { u32 x, y; };

struct Launch {
  void (*kernel)(const void* params);
  const void* params;
  const u64* tensors;  // sorted pairs: a first address, and one past the last
  const u8 *image_begin, *image_end;  // the kernel's library, which holds its constant tables
  u64 seed;
  int tensor_count, blocks_x, blocks_y, threads, shared_bytes, cluster;
};
extern "C" const char* emu_launch(const Launch&);  // what went wrong, or null

// scheduler.cpp. These are constant for as long as a fiber runs a kernel.
EMU_PURE Index thread_index();
EMU_PURE Index block_index();
EMU_PURE Index grid_size();
EMU_PURE int cluster_rank();

// memory.cpp
EMU_PURE u8* shared_memory();
u32 shared_address(const void* p);
void wait_for_inputs();
void prefetch_l2(const void* p, int bytes);
void prefetch_line(const void* p);

// barriers.cpp
void sync_warp();
u32 shuffle(u32 value, int lane);
void sync_block();
void sync_threads(int id, int threads);
void cluster_arrive();
void cluster_wait();
void init_barrier(void* barrier, int arrivals);
void expect(void* barrier, int bytes);
void arrive(void* barrier);
void arrive_in(int rank, void* barrier);
void wait(void* barrier, int parity);

// copies.cpp
void copy_word_async(void* to, const void* from);
void arrive_after_copies(void* barrier);
void copy_async(void* to, const void* from, bool inside = true);
void commit_copies();
void wait_for_copies(int pending);
void load_box(void* to, const void* map, int column, int row, void* barrier, u32 ranks);
void load_bytes(void* to, const void* from, int bytes, void* barrier);
void load_from(int rank, const void* from, void* chunk);
void store_box(const void* map, int column, int row, const void* from);
void commit_stores();
void wait_for_store_reads();

// matrices.cpp
void load_matrices(u32* d, const void* row);
void store_matrices(void* row, const u32* a, bool transposed);
void mma(Type type, void* d, const u32* a, u32 b0, u32 b1);
void wgmma(Type type, int columns, void* d, const u32* a_registers, u64 a, u64 b, bool accumulate);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

// numbers.cpp
EMU_PURE u32 prmt(u32 a, u32 b, u32 selector);
EMU_PURE float decode(Type type, u32 bits);
EMU_PURE u32 encode(Type type, double x);
EMU_PURE u32 fused_multiply_add(Type type, u32 a, u32 b, u32 c);
EMU_PURE int round_to_int(float x);

}  // namespace emu
