/* The template of an as_packed_dot that multiplies the weights' codes as they are, in integers. For that, each run of
   a is rounded to bytes with a scale of its own. AS_ARM_DOT is whether the CPU has Arm's dot product. */
#include "packed/gemv.h"

/* A lane of these stands for a quad: four neighbours in a run. */
typedef int32_t quad_ints __attribute__((vector_size(32)));
typedef float quad_floats __attribute__((vector_size(32)));

typedef struct {
    as_bytes codes;
    quad_floats scale, sums; /* the scale in every lane, and the sum of each quad's rounded values */
} rounded_run;

/* `a` is from -127 to 127. Weights without a sign are below 128. */
AS_INLINE quad_floats dot_quads(as_bytes weights, as_bytes a, int is_signed) {
    quad_ints sums = {0};
#if AS_X86
    if (is_signed) { /* the instruction takes one side as unsigned, so the signs move to the other */
        __asm__("vpsignb %2, %1, %0" : "=x"(a) : "x"(a), "x"(weights));
        __asm__("vpabsb %1, %0" : "=x"(weights) : "x"(weights));
    }
    __asm__("vpmaddubsw %2, %1, %0" : "=x"(sums) : "x"(weights), "x"(a));
    __asm__("vpmaddwd %2, %1, %0" : "=x"(sums) : "x"(sums), "x"((quad_ints){0} + 0x10001));
#elif AS_ARM_DOT
    union { as_bytes whole; as_half_bytes halves[2]; } x = {weights}, y = {a}, z = {{0}};
    AS_UNROLL for (int i = 0; i < 2; i++)
        __asm__(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
                : "+w"(z.halves[i])
                : "w"(x.halves[i]), "w"(y.halves[i]));
    sums = (quad_ints)z.whole;
#else
    AS_UNROLL for (int shift = 0; shift < 32; shift += 8)
        sums += ((quad_ints)((as_words)weights << shift) >> 24) * ((quad_ints)((as_words)a << shift) >> 24);
#endif
    return __builtin_convertvector(sums, quad_floats);
}

/* A run that is not finite gets a NaN for its scale. */
static void round_run(rounded_run *to, const float *from) {
    typedef int8_t narrow __attribute__((vector_size(AS_LANES), may_alias));
    as_vec largest = {0};
    AS_UNROLL for (int i = 0; i < AS_RUN; i += AS_LANES) largest = as_maximum(largest, as_abs(as_load(from + i)));
    float size = as_max_lanes(largest), factor = size < 0x1p-100f ? 0 : 127 / size;
    /* Adding 1.5 * 2^23 rounds a number, and leaves it in a float's lowest bits. */
    AS_UNROLL for (int i = 0; i < RUN_VECTORS; i++)
        ((narrow *)&to->codes)[i] =
            __builtin_convertvector((as_ivec)(as_load(from + i * AS_LANES) * factor + 0x1.8p23f), narrow);
    to->scale = size * (1.0f / 127) + size * 0 - (quad_floats){0};
    to->sums = dot_quads((as_bytes){0} + 1, to->codes, 0) * to->scale;
}

/* For each quad of a run, its group's entry. */
AS_INLINE quad_floats by_quad(const float *groups, int run) {
    quad_floats first = groups[run * AS_RUN / AS_GROUP] - (quad_floats){0};
    if (AS_GROUP == AS_RUN) return first;
    quad_floats second = groups[2 * run + 1] - (quad_floats){0};
#ifdef __clang__
    return __builtin_shufflevector(first, second, 0, 1, 2, 3, 12, 13, 14, 15);
#else
    return __builtin_shuffle(first, second, (quad_ints){0, 1, 2, 3, 12, 13, 14, 15});
#endif
}

/* The same sum of all quads, in a vector of the CPU's own width. */
AS_INLINE as_vec as_one_vector(quad_floats x) {
#if AS_LANES == 4
    return (as_vec){x[0], x[1], x[2], x[3]} + (as_vec){x[4], x[5], x[6], x[7]};
#else
    return (as_vec){x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
#endif
}

AS_INLINE void multiply_tile(as_vec totals[ROWS], const as_packed_rows *b, const tile_rows *weights, const char *a,
                             int64_t step) {
    quad_floats sums[ROWS][4] = {0};
    for (int64_t at = 0, byte = 0; at < b->length; at += AS_VALUES, byte += AS_BYTES, a += RUNS * sizeof(rounded_run)) {
        as_groups groups[COLS];
        AS_UNROLL for (int j = 0; j < COLS; j++) {
            fetch_ahead(weights->blocks[j] + byte);
            AS_OF_FORMAT(as_scales_)(&groups[j], weights->blocks[j] + byte);
        }
        AS_UNROLL for (int run = 0; run < RUNS; run++)
            AS_UNROLL for (int j = 0; j < COLS; j++) {
                as_bytes codes = AS_OF_FORMAT(as_codes_)(weights->blocks[j] + byte, run);
                AS_UNROLL for (int i = 0; i < ROWS; i++) {
                    const rounded_run *x = (const rounded_run *)(a + i * step) + run;
                    quad_floats products = dot_quads(codes, x->codes, AS_SIGNED) * x->scale;
                    if (AS_ZERO) products -= x->sums * (float)AS_ZERO;
                    sums[i][j] += products * by_quad(groups[j].scales, run);
                    if (AS_HAS_MIN) sums[i][j] -= x->sums * by_quad(groups[j].mins, run);
                }
            }
    }
    AS_UNROLL for (int i = 0; i < ROWS; i++) {
        as_vec columns[4];
        AS_UNROLL for (int j = 0; j < 4; j++) columns[j] = as_one_vector(sums[i][j]);
        totals[i] = as_sum_four(columns);
    }
}

void AS_NAME(const as_packed_rows *b, const as_few_rows *a, float *sums, int64_t row_step) {
    int64_t runs = b->length / AS_RUN;
    rounded_run *rounded = (rounded_run *)a->room;
    for (int64_t row = 0; row < as_round_up(a->count, ROWS); row++)
        for (int64_t run = 0; run < runs; run++) round_run(rounded++, a->data + row * a->step + run * AS_RUN);
    sweep(b, a->room, runs * (int64_t)sizeof(rounded_run), a->count, sums, row_step);
}
