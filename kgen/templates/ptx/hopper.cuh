// Whole warpgroups hand registers back to the block, or take them from it.
template <int COUNT> DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}
template <int COUNT> DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

// Every thread of the cluster arrives. The arrival is relaxed: it publishes no ordinary store.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
DEVICE u32 address_in(int rank, const void* p) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
  return address;
}
// Makes this thread's stores to shared memory visible to the blocks that it next meets at a barrier.
DEVICE void publish_shared() { asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory"); }
DEVICE Chunk load_from(int rank, const void* p) {
  Chunk c;
  asm volatile("ld.shared::cluster.v4.u32 {{ operands(0, 4) }}, [%4];"
               : {{ constraints("=r", "c.words", 4) }} : "r"(address_in(rank, p)) : "memory");
  return c;
}

DEVICE void init_barrier(Barrier& b, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(&b)), "r"(arrivals) : "memory");
}
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// Orders this thread's ordinary accesses to shared memory before those of TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void arrive(Barrier& b) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(&b)) : "memory");
}
DEVICE void arrive_in(int rank, Barrier& b) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(address_in(rank, &b)) : "memory");
}
DEVICE void arrive_expecting(Barrier& b, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(&b)), "r"(bytes) : "memory");
}
DEVICE void expect(Barrier& b, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" :: "r"(shared_address(&b)), "r"(bytes) : "memory");
}
// Returns once the phase of this parity is over. On a fresh barrier, parity 1 is.
DEVICE void wait(Barrier& b, int parity) {
  asm volatile("{\n.reg .pred over;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
               "@!over bra again;\n}" :: "r"(shared_address(&b)), "r"(parity) : "memory");
}
// The same, asleep, for producers, which mostly wait.
DEVICE void wait_idly(Barrier& b, int parity) {
  asm volatile("{\n.reg .pred over;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1, 1000000;\n"
               "@!over bra again;\n}" :: "r"(shared_address(&b)), "r"(parity) : "memory");
}

// Copies that report their bytes to a barrier. A box's corner is at byte `column` of `row`.
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }
DEVICE void prefetch_box(const TensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {{ operands(1, 2) }}];"
               :: "l"(&map), "r"(column), "r"(row));
}
DEVICE void load_box(void* to, const TensorMap& map, int column, int row, Barrier& b) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {{ operands(2, 2) }}], [%4];"
               :: "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&b))
               : "memory");
}
// The same, for bytes that L2 should evict first. Others get no policy: evict_normal slows shared bytes.
DEVICE void load_box_once(void* to, const TensorMap& map, int column, int row, Barrier& b) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {{ operands(2, 2) }}], [%4], %5;"
               :: "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&b)),
                  "l"(policy) : "memory");
}
// A box to the same place in each block of the cluster whose bit is set in `ranks`.
DEVICE void multicast_box(void* to, const TensorMap& map, int column, int row, Barrier& b, u16 ranks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {{ operands(2, 2) }}], [%4], %5;"
               :: "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&b)),
                  "h"(ranks) : "memory");
}
DEVICE void load_bytes(void* to, const void* from, int bytes, Barrier& b) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&b)) : "memory");
}
// A copy of one word, and an arrival that happens once all of this thread's such copies have landed.
DEVICE void copy_word_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared_address(to)), "l"(from) : "memory");
}
DEVICE void arrive_after_copies(Barrier& b) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(&b)) : "memory");
}

DEVICE void store_box(const TensorMap& map, int column, int row, const void* from) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {{ operands(1, 2) }}], [%3];"
               :: "l"(&map), "r"(column), "r"(row), "r"(shared_address(from)) : "memory");
}
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Returns once this thread's stores have read their shared memory.
DEVICE void wait_for_store_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

{% include "ptx/load_matrices.cuh" %}
// No memory clobber, so that loads can move past it. It keeps its order with the fences, which are volatile.
template <bool TRANSPOSED> DEVICE void store_matrices(void* row, const u32 (&a)[4]) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {{ operands(1, 4) }};"
                 :: "r"(shared_address(row)), {{ constraints("r", "a", 4) }});
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {{ operands(1, 4) }};"
                 :: "r"(shared_address(row)), {{ constraints("r", "a", 4) }});
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

{% set count = spec.mma_columns // 2 %}
{% set first = count + (4 if spec.decodes else 1) %}
{% set types = "s32.s8.s8" if problem.mma_result == "int" else ["f32", problem.operand, problem.operand] | join(".") %}
{% set signs_and_order = {"i8": "", "e4m3": ", 1, 1"}.get(problem.operand, ", 1, 1, 0") %}
// Starts d = a * b + (accumulate ? d : 0), for 64 rows of a and 32 bytes of K.
// A u64 operand is a descriptor of a tile in shared memory.
template <class T, class Result>
DEVICE void wgmma(Result (&d)[{{ count }}], {{ "const u32 (&a)[4]" if spec.decodes else "u64 a" }}, u64 b,
                  bool accumulate) {
  static_assert(SAME<T, {{ problem.operand }}>);
  asm volatile(
      "{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, %{{ first + 1 }}, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n{{ spec.mma_columns }}k{{ problem.step_k }}.{{ types }} "
      "{{ operands(0, count) }}, "
      "{{ operands(count, 4) if spec.decodes else "%" ~ count }}, %{{ first }}, accumulate{{ signs_and_order }};\n}"
      : {{ constraints("+r" if problem.mma_result == "int" else "+f", "d", count) }}
      : {{ constraints("r", "a", 4) if spec.decodes else '"l"(a)' }}, "l"(b), "r"(int(accumulate)));
}
