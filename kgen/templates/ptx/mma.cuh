// For bytes that are read once. Not ld.global.nc, which ptxas may move above wait_for_inputs.
{# Asking L2 for the neighbouring bytes too only slows a load of weights that were prefetched. #}
{% set widening = "" if weights.borrowed else ".L2::256B" %}
DEVICE Chunk load_once(const void* p) {
  Chunk c;
  asm volatile("ld.global.L1::no_allocate{{ widening }}.v4.u32 {{ operands(0, 4) }}, [%4];"
               : {{ constraints("=r", "c.words", 4) }} : "l"(p));
  return c;
}

{% if problem.batch_invariant %}
// For 8 bytes whose neighbours are read next. Asking L2 for 256 would make small layers up to a tenth slower.
DEVICE u64 load_briefly(const void* p) {
  u32 low, high;
  asm volatile("ld.global.L1::evict_first.L2::128B.v2.u32 {{ operands(0, 2) }}, [%2];" : "=r"(low), "=r"(high) : "l"(p));
  return u64(high) << 32 | low;
}

{% endif %}
// Starts a copy of one chunk to shared memory.
DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// d += a * b, for 16 rows of a, 8 columns of b and 32 bytes of K.
{% set types = "s32.s8.s8.s32" if problem.operand == "i8" else "f32.{0}.{0}.f32".format(problem.operand) %}
template <class T, class Result> DEVICE void mma(Result (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(SAME<T, {{ problem.operand }}>);
  asm volatile("mma.sync.aligned.m16n8k{{ problem.step_k }}.row.col.{{ types }} "
      "{{ operands(0, 4) }}, {{ operands(4, 4) }}, {{ operands(8, 2) }}, {{ operands(0, 4) }};"
      : {{ constraints("+r" if problem.mma_result == "int" else "+f", "d", 4) }}
      : {{ constraints("r", "a", 4) }}, "r"(b0), "r"(b1));
}
