// Four matrices of 8 rows by 16 bytes. Lane 8 i + r gives the address of row r of matrix i.
DEVICE void load_matrices(u32 (&d)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{ operands(0, 4) }}, [%4];"
               : {{ constraints("=r", "d", 4) }} : "r"(shared_address(row)) : "memory");
}
