// Host versions of the wrappers in kgen/templates/ptx. This takes the place of their namespace.
namespace ptx {

// Inlined, so that the address of a fault leads back to the kernel's own line.
#define WRAPPER inline __attribute__((always_inline))

template <class T> constexpr emu::Type type_of() {
  static_assert(SAME<T, i8> || SAME<T, e4m3> || SAME<T, f16> || SAME<T, bf16>, "not an emulated type");
  return SAME<T, i8> ? emu::I8 : SAME<T, e4m3> ? emu::E4M3 : SAME<T, f16> ? emu::F16 : emu::BF16;
}
template <class T, class Sum> constexpr bool SUMS = SAME<T, i8> ? SAME<Sum, int> : SAME<Sum, float>;

using emu::shared_memory, emu::shared_address, emu::wait_for_inputs, emu::prefetch_l2, emu::prefetch_line;
using emu::sync_warp, emu::sync_block, emu::sync_threads;
using emu::cluster_rank, emu::cluster_arrive, emu::cluster_wait;
using emu::copy_async, emu::copy_word_async, emu::commit_copies, emu::commit_stores, emu::wait_for_store_reads;
using emu::wgmma_fence, emu::wgmma_commit, emu::prmt, emu::round_to_int;

// Hints, fences and register allocation mean nothing here.
WRAPPER void launch_dependents() {}
WRAPPER void prefetch_map(const TensorMap&) {}
WRAPPER void prefetch_box(const TensorMap&, int, int) {}
WRAPPER void fence_barrier_init() {}
WRAPPER void fence_async_proxy() {}
template <class T> WRAPPER void pin(T&) {}
template <class T> WRAPPER void pin_global(T*&) {}
template <int COUNT> WRAPPER void release_registers() {}
template <int COUNT> WRAPPER void claim_registers() {}

WRAPPER bool elect() { return emu::sync_warp(), threadIdx.x % 32 == 0; }
WRAPPER int opaque_zero() { return 0; }
WRAPPER u32 high_half(u32 x) { return x >> 16; }
WRAPPER u32 dot_bytes(u32 a, u32 b, u32 c) {
  for (int bit = 0; bit < 32; bit += 8) c += (a >> bit & 0xFF) * (b >> bit & 0xFF);
  return c;
}
WRAPPER u32 twice(u32 x, int half) { return (x >> 16 * half & 0xFFFF) * 0x10001; }
WRAPPER u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }
WRAPPER float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
WRAPPER float to_float(float x) { return x; }
WRAPPER float to_float(bf16 x) { return as_float(u32(x.bits) << 16); }
WRAPPER float to_float(f16 x) { return emu::decode(emu::F16, x.bits); }
WRAPPER float max_or_nan(float a, float b) { return a != a || b != b ? as_float(0x7FFFFFFF) : fmaxf(a, b); }
WRAPPER float power_of_two(float x) { return __builtin_exp2f(x); }
WRAPPER float reciprocal(float x) { return 1.f / x; }
WRAPPER int count_up(int& shared_counter) { return shared_counter++; }  // threads switch only where they wait
template <int TABLE> WRAPPER u32 lop3(u32 a, u32 b, u32 c) {
  auto term = [=](int i) { return TABLE >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0; };
  return term(0) | term(1) | term(2) | term(3) | term(4) | term(5) | term(6) | term(7);
}
template <class T> WRAPPER u32 pack(float low, float high) {
  return emu::encode(type_of<T>(), low) | emu::encode(type_of<T>(), high) << 8 * sizeof(T);
}
template <class T> WRAPPER u32 fma2(u32 a, u32 b, u32 c) {
  return emu::fused_multiply_add(type_of<T>(), a, b, c) |
         emu::fused_multiply_add(type_of<T>(), a >> 16, b >> 16, c >> 16) << 16;
}

WRAPPER int shuffle(int value, int lane) { return emu::shuffle(value, lane); }
WRAPPER float shuffle_xor(float value, int mask) {
  return as_float(emu::shuffle(as_bits(value), threadIdx.x ^ mask));
}

WRAPPER void init_barrier(Barrier& b, int arrivals) { emu::init_barrier(&b, arrivals); }
WRAPPER void arrive(Barrier& b) { emu::arrive(&b); }
WRAPPER void arrive_expecting(Barrier& b, int bytes) { emu::expect(&b, bytes), emu::arrive(&b); }
WRAPPER void arrive_after_copies(Barrier& b) { emu::arrive_after_copies(&b); }
WRAPPER void arrive_in(int rank, Barrier& b) { emu::arrive_in(rank, &b); }
WRAPPER void expect(Barrier& b, int bytes) { emu::expect(&b, bytes); }
WRAPPER void wait(Barrier& b, int parity) { emu::wait(&b, parity); }
WRAPPER void wait_idly(Barrier& b, int parity) { emu::wait(&b, parity); }

WRAPPER u64 load_briefly(const void* p) { return *static_cast<const u64*>(p); }
WRAPPER Chunk load_once(const void* p) { return *static_cast<const Chunk*>(p); }
WRAPPER void copy_chunk_if(bool wanted, void* to, const void* from, bool inside = true) {
  if (wanted) emu::copy_async(to, from, inside);
}
WRAPPER void copy_word_if(bool wanted, void* to, const void* from) {
  if (wanted) emu::copy_word_async(to, from);
}
template <int PENDING> WRAPPER void wait_for_copies() { emu::wait_for_copies(PENDING); }
WRAPPER void load_box(void* to, const TensorMap& map, int column, int row, Barrier& b) {
  emu::load_box(to, &map, column, row, &b, 1 << cluster_rank());
}
WRAPPER void load_box_once(void* to, const TensorMap& map, int column, int row, Barrier& b) {
  load_box(to, map, column, row, b);
}
WRAPPER void multicast_box(void* to, const TensorMap& map, int column, int row, Barrier& b, u16 ranks) {
  emu::load_box(to, &map, column, row, &b, ranks);
}
WRAPPER void load_bytes(void* to, const void* from, int bytes, Barrier& b) { emu::load_bytes(to, from, bytes, &b); }
WRAPPER void publish_shared() {}
WRAPPER Chunk load_from(int rank, const void* p) {
  Chunk c;
  emu::load_from(rank, p, &c);
  return c;
}
WRAPPER void store_box(const TensorMap& map, int column, int row, const void* from) {
  emu::store_box(&map, column, row, from);
}

WRAPPER void load_matrices(u32 (&d)[4], const void* row) { emu::load_matrices(d, row); }
template <bool TRANSPOSED> WRAPPER void store_matrices(void* row, const u32 (&a)[4]) {
  emu::store_matrices(row, a, TRANSPOSED);
}
template <class T, class Sum> WRAPPER void mma(Sum (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(SUMS<T, Sum>);
  emu::mma(type_of<T>(), d, a, b0, b1);
}
template <class T, class Sum, int COUNT>
WRAPPER void wgmma(Sum (&d)[COUNT], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(SUMS<T, Sum>);
  emu::wgmma(type_of<T>(), 2 * COUNT, d, a, 0, b, accumulate);
}
template <class T, class Sum, int COUNT> WRAPPER void wgmma(Sum (&d)[COUNT], u64 a, u64 b, bool accumulate) {
  static_assert(SUMS<T, Sum>);
  emu::wgmma(type_of<T>(), 2 * COUNT, d, nullptr, a, b, accumulate);
}
template <int PENDING> WRAPPER void wgmma_wait() { emu::wgmma_wait(PENDING); }

}  // namespace ptx
