import ctypes

from kgen.jit import nvrtc
from kgen.jit.program import Program
from kgen.jit.structs import Field, Struct

INNER = Struct("Inner", Field("const int*", "data"), Field("bool", "flag"))
OUTER = Struct(
    "Outer",
    Field("bool", "a"),
    Field(INNER, "b"),
    Field("int", "c", length=3),
    Field("i64", "d"),
    alignment=64,
)


def test_fields_are_packed_where_c_puts_them():
    class Inner(ctypes.Structure):
        _fields_ = [("data", ctypes.c_void_p), ("flag", ctypes.c_bool)]

    class Outer(ctypes.Structure):
        _fields_ = [("a", ctypes.c_bool), ("b", Inner), ("c", ctypes.c_int * 3), ("d", ctypes.c_int64)]

    packed = OUTER.pack(True, INNER.pack(4096, True), 1, 2, 3, -4)
    assert packed == bytes(Outer(True, Inner(4096, True), (1, 2, 3), -4)).ljust(64, b"\0")


def test_the_declaration_compiles_with_the_size_that_it_asserts():
    kernel = 'extern "C" __global__ void k(Outer p) { *(int*)p.b.data = p.c[2] + p.d; }'
    source = f"using i64 = long long;\n{INNER.declaration}\n{OUTER.declaration}\n{kernel}"
    assert "sizeof(Outer) == 64" in source
    assert nvrtc.compile_program(Program("k", source, "sm_80", 32, 0)).cubin
