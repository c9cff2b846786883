"""The parameters that every GEMM takes, and those that several other kernels share."""

from __future__ import annotations

from kgen.jit.structs import Field, Struct

STRIDED = Struct(
    "Strided",
    Field("const u8*", "data", "null where there are none"),
    Field("int", "stride", "in bytes"),
    Field("int", "group_stride"),
    Field("Type", "type", stored_as="int"),
    Field("int", "expert_stride"),
)
STRIDED_TYPES = ("F32", "BF16", "F16", "UE8M0")
F32, BF16, F16, UE8M0 = range(len(STRIDED_TYPES))
NOTHING = STRIDED.pack(0, 0, 0, F32, 0)

WEIGHTS = Struct(
    "Weights",
    Field("const u8*", "codes"),
    Field("const u8*", "groups"),
    Field(STRIDED, "scales"),
    Field("const i8*", "codebook", "or any other table that a decoder reads"),
    Field("const i8*", "token_codebook"),
    Field("const float*", "steps", "the values of one unit of each codebook,"),
    Field("float", "step", "or their product"),
)

# A mainloop's tensor maps come before these.
GEMM_PARAMS = Struct(
    "Params",
    Field(WEIGHTS, "w"),
    Field("const u8*", "x"),
    Field("i64", "x_pitch"),
    Field(STRIDED, "token_scales"),
    Field(STRIDED, "bias"),
    Field("Out*", "out"),
    Field("i64", "out_pitch"),
    Field("const int*", "routes", "the schedule's"),
    Field("int", "m"),
    Field("int", "short_tokens", "the height of the tokens' short box"),
    Field("int", "top_k", "the rows that each token gives, where routes are a router's choices"),
    Field("bool", "wide_routes", "which may be int64"),
    Field("bool", "late_trigger", "the next kernel may start only once this one is past its PDL wait"),
    alignment=64,
)

NORM = Struct(
    "Norm",
    Field("const u8*", "gain"),
    Field("const u8*", "residual", "or null"),
    Field("i64", "residual_pitch"),
    Field("u8*", "sum", "of x and the residual. Rows are padded to 8 values"),
    Field("float", "eps"),
    Field("int", "gain_type"),
)

MOVE = Struct(
    "Move",
    Field("const u8*", "x"),
    Field("i64", "x_pitch"),
    Field("Chunk*", "out"),
    Field("const u32*", "scales"),
    Field("i64", "token_stride"),
    Field("i64", "word_stride"),
    Field("u32*", "out_scales", "[words][out_stride]"),
    Field("int", "out_stride"),
    Field("int", "tokens"),
    Field("int", "words"),
)
