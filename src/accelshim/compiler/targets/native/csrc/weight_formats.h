/* The floating-point types in which the kernels read weights and activations. Quantized weights are in packed/.

   To add a type, add a row and its two functions. The dtype codes, the dispatch below and the planner (through
   declarations.py) all follow the table. */
#pragma once

#include "vec.h"

/* Its code, its name (torch's, if it has one), the elements in a block, and the bytes of a block. */
#define AS_WEIGHT_FORMATS(X, ...)            \
    X(AS_F32, float32, 1, 4, __VA_ARGS__)    \
    X(AS_BF16, bfloat16, 1, 2, __VA_ARGS__)  \
    X(AS_F16, float16, 1, 2, __VA_ARGS__)

/* as_get_NAME gives element i as a float, and as_read_NAME the AS_LANES elements from i on. */
AS_INLINE as_hvec as_load_halves(const void *p, int64_t i) { return *(const as_loose_hvec *)((const uint16_t *)p + i); }
AS_INLINE float as_get_float32(const void *p, int64_t i) { return ((const float *)p)[i]; }
AS_INLINE as_vec as_read_float32(const void *p, int64_t i) { return as_load((const float *)p + i); }
AS_INLINE float as_get_bfloat16(const void *p, int64_t i) { return as_from_bf16(((const uint16_t *)p)[i]); }
AS_INLINE as_vec as_read_bfloat16(const void *p, int64_t i) { return as_widen_bf16(as_load_halves(p, i)); }
AS_INLINE float as_get_float16(const void *p, int64_t i) { return as_from_f16(((const uint16_t *)p)[i]); }
AS_INLINE as_vec as_read_float16(const void *p, int64_t i) { return as_widen_f16(as_load_halves(p, i)); }

/* Only loops and masks use the types after the formats. A counter has no memory: an element's value is its address. */
#define AS_CODE(code, ...) code,
enum as_dtype {
    AS_WEIGHT_FORMATS(AS_CODE, ) AS_BOOL, AS_F64, AS_I64, AS_I32, AS_I16, AS_I8, AS_U8, AS_COUNTER, AS_PACKED
};

/* Matmul and convolution refuse any other weight before a plan starts, so the dispatch need not test its last case. */
AS_INLINE int as_is_weight_format(int64_t dtype) { return (dtype >= 0 && dtype < AS_BOOL) || dtype == AS_PACKED; }
#define AS_IS(dtype, code) (code == AS_BOOL - 1 || dtype == code)

#define AS_IF_BYTES(code, name, block, bytes, dtype) AS_IS(dtype, code) ? bytes :
#define AS_IF_READER(code, name, block, bytes, dtype, reader, p, i) if (AS_IS(dtype, code)) return reader##name(p, i);
#define AS_IF_CALL(code, name, block, bytes, dtype, function, ...) AS_IS(dtype, code) ? function(__VA_ARGS__, code) :

/* These cost no branch where `dtype` is a constant. The size is that of a block, or of a bool. */
AS_INLINE int64_t as_size_of(int64_t dtype) {
    return dtype == AS_F32 ? 4 : dtype == AS_BOOL ? 1 : AS_WEIGHT_FORMATS(AS_IF_BYTES, dtype) 0;
}
AS_INLINE float as_get(const void *p, int64_t i, int64_t dtype) {
    AS_WEIGHT_FORMATS(AS_IF_READER, dtype, as_get_, p, i)
}
AS_INLINE as_vec as_read(const void *p, int64_t i, int64_t dtype) {
    AS_WEIGHT_FORMATS(AS_IF_READER, dtype, as_read_, p, i)
}

/* Calls function(..., dtype) with the format as a constant, so that it is compiled once for each. */
#define AS_WITH_DTYPE(dtype, ...) (AS_WEIGHT_FORMATS(AS_IF_CALL, (dtype), __VA_ARGS__)(void)0)
