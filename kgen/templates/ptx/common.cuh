DEVICE u8* shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return memory;
}
DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

DEVICE int opaque_zero() { return threadIdx.y; }  // blocks are one-dimensional

// The compiler moves no use of a pinned register across this point, nor out of a loop round it.
DEVICE void pin(int& x) { asm volatile("" : "+r"(x) :: "memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x) :: "memory"); }
DEVICE void pin(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
template <class T> DEVICE void pin_global(T*& p) {
  asm volatile("" : "+l"(p) :: "memory");
  __builtin_assume(__isGlobal(p));
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory");
}
DEVICE void sync_warp() { __syncwarp(); }
DEVICE int shuffle(int value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE int count_up(int& shared_counter) { return atomicAdd(&shared_counter, 1); }  // gives the count before
DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Programmatic dependent launch (PDL). Until wait_for_inputs returns, earlier kernels may still be running.
{% if capability >= 90 %}
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// True in one lane of a whole warp. Knowing that, ptxas issues a bulk copy without a loop over lanes.
DEVICE bool elect() {
  u32 chosen;
  asm volatile("{\n.reg .pred chosen;\nelect.sync _|chosen, 0xffffffff;\nselp.u32 %0, 1, 0, chosen;\n}"
               : "=r"(chosen));
  return chosen;
}
// A hint, so it is safe before the PDL wait. The address and the size are multiples of 16.
DEVICE void prefetch_l2(const void* p, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(p), "r"(bytes));
}
{% else %}
DEVICE void launch_dependents() {}
DEVICE void wait_for_inputs() {}
DEVICE bool elect() { return threadIdx.x % 32 == 0; }
DEVICE void prefetch_l2(const void*, int) {}
{% endif %}
DEVICE void prefetch_line(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }

// Each of the selector's four low nibbles picks a byte of b:a; its top bit spreads that byte's sign.
DEVICE u32 prmt(u32 a, u32 b, u32 selector) {
  u32 d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(selector));
  return d;
}
// TABLE is the wanted function of a = 0xF0, b = 0xCC and c = 0xAA.
template <int TABLE> DEVICE u32 lop3(u32 a, u32 b, u32 c) {
  u32 d;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(d) : "r"(a), "r"(b), "r"(c), "n"(TABLE));
  return d;
}
// c plus the products of a's bytes with b's.
DEVICE u32 dot_bytes(u32 a, u32 b, u32 c) {
  u32 d;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}
// x >> 16, as a dot product: shifts would share a pipe with prmt, and decoding is bound by that pipe.
DEVICE u32 high_half(u32 x) {
  u32 d;
  asm("dp2a.lo.u32.u32 %0, %1, 0x100, 0;" : "=r"(d) : "r"(x));
  return d;
}

DEVICE u32 as_bits(float x) { return __float_as_uint(x); }
DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return as_float(u32(x.bits) << 16); }
DEVICE float to_float(f16 x) {
  float d;
  asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(x.bits));
  return d;
}
// To nearest even; NaN gives 0.
DEVICE int round_to_int(float x) { return __float2int_rn(x); }
// Unlike fmaxf, this keeps a NaN.
DEVICE float max_or_nan(float a, float b) {
  float d;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
// Each is within 2 ulp, and flushes subnormals to zero.
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Two floats rounded to T, side by side. e4m3 saturates.
template <class T> DEVICE u32 pack(float low, float high) {
  u32 d;
  if constexpr (SAME<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  if constexpr (SAME<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  if constexpr (SAME<T, e4m3>) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    d = pair;
  }
  return d;
}
// The low or the high half of x, in both halves. ptxas folds this into the fma2 that takes it.
DEVICE u32 twice(u32 x, int half) {
  u16 halves[2];
  asm("mov.b32 { %0, %1 }, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(x));
  asm("mov.b32 %0, { %1, %1 };" : "=r"(x) : "h"(halves[half]));
  return x;
}
// a * b + c on two 16-bit floats at once. It is the only bf16 arithmetic that sm_80 has.
template <class T> DEVICE u32 fma2(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (SAME<T, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  if constexpr (SAME<T, f16>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}
