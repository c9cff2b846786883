// Asynchronous copies under a predicate. A branch round them would keep ptxas from mixing them with the MMAs.
// A chunk that is not `inside` its row is not read, and arrives as zeros.
DEVICE void copy_chunk_if(bool wanted, void* to, const void* from, bool inside = true) {
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n"
               "@wanted cp.async.cg.shared.global.L2::128B [%1], [%2], 16, %3;\n}"
               :: "r"(int(wanted)), "r"(shared_address(to)), "l"(from), "r"(inside ? 16 : 0) : "memory");
}
DEVICE void copy_word_if(bool wanted, void* to, const void* from) {
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n"
               "@wanted cp.async.ca.shared.global [%1], [%2], 4;\n}"
               :: "r"(int(wanted)), "r"(shared_address(to)), "l"(from) : "memory");
}
