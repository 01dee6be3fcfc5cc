/* All that a generated function includes: wide vectors, and torch's meaning of the operations that C lacks. */
#ifndef AS_LOOP_BODY_H
#define AS_LOOP_BODY_H

#include "loop.h"
#include "vec_math.h"

/* AS_LANES numbers of each kind, at any alignment. */
typedef as_loose_vec as_floats;
typedef double as_doubles __attribute__((vector_size(8 * AS_LANES), aligned(8), may_alias));
typedef int64_t as_integers __attribute__((vector_size(8 * AS_LANES), aligned(8), may_alias));

#define AS_FOR_LANES for (int l = 0; l < AS_LANES; l++)

/* Keeps a product from being fused into a sum, where the last bit decides a comparison or an index. */
#define AS_ROUND_NOW(x) __asm__("" : "+m"(x))

AS_INLINE as_vec as_truth(as_ivec mask) { return (as_vec)(mask & (as_ivec)as_splat(1)); }

#define AS_DIVISIONS(type, suffix)                                                                                     \
    AS_INLINE type as_remainder##suffix(type a, type b) {                                                              \
        type rest = __builtin_fmod##suffix(a, b);                                                                      \
        return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;                                                   \
    }                                                                                                                  \
    AS_INLINE type as_floor_divide##suffix(type a, type b) {                                                           \
        if (b == 0) return a / b;                                                                                      \
        type rest = __builtin_fmod##suffix(a, b), quotient = (a - rest) / b;                                           \
        if (rest != 0 && (rest < 0) != (b < 0)) quotient -= 1;                                                         \
        if (quotient == 0) return __builtin_copysign##suffix(0, a / b);                                                \
        type whole = __builtin_floor##suffix(quotient);                                                                \
        return quotient - whole > (type)0.5 ? whole + 1 : whole;                                                       \
    }
AS_DIVISIONS(float, f)
AS_DIVISIONS(double, )

/* A divisor of 0, or of -1 under the most negative number, would raise a signal. */
AS_INLINE int64_t as_integer_fmod(int64_t a, int64_t b, int64_t *status) {
    if (b == 0) *status = AS_DIVISION_BY_ZERO;
    return b == 0 || b == -1 ? 0 : a % b;
}
AS_INLINE int64_t as_integer_remainder(int64_t a, int64_t b, int64_t *status) {
    int64_t rest = as_integer_fmod(a, b, status);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
AS_INLINE int64_t as_integer_floor_divide(int64_t a, int64_t b, int64_t *status) {
    int64_t rest = as_integer_fmod(a, b, status);
    return b == 0 || b == -1 ? -a : a / b - (rest != 0 && (rest < 0) != (b < 0));
}
AS_INLINE int64_t as_integer_pow(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 ? 1 : base == -1 ? 1 - 2 * (exponent & 1) : 0;
    int64_t power = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1) power *= base;
    return power;
}

#endif
