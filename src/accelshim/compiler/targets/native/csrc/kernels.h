/* The kernel library's interface. declarations.py reads the structs and enums here, so keep them to plain declarations.

   A plan is a list of steps that one team of threads runs in order; team/team.h says how they share each. Every field is one
   8-byte word. A dtype is an as_dtype of weight_formats.h. Strides count elements. Pointers need only their element's
   alignment, and a kernel touches nothing outside the tensors it is given. Any size may be 0.
   All arithmetic is float32, and a result does not depend on which thread computed it. */
#pragma once

#include <stdint.h>

enum as_status { AS_OK, AS_NO_MEMORY, AS_OUT_OF_BOUNDS, AS_DIVISION_BY_ZERO, AS_UNKNOWN_FORMAT };

/* One thread's view of its team. Work is divided for `size` threads, and `id` is below that. */
typedef struct {
    int64_t id, size;
    int64_t *status;        /* a step stores an as_status here to end the plan after itself */
    char *workspace;        /* 64-byte aligned, common to the team, as large as the step asked for */
    struct as_board *board;
} as_team;

typedef void as_step(const as_team *team, const void *args);
typedef int64_t as_workspace_bytes(const void *args, int64_t threads); /* or -AS_UNKNOWN_FORMAT */

/* Element (m, n) is at data[m / group_rows * group_stride + m % group_rows * row_stride + n * col_stride].
   A group is one item of a batch: with it, a bias, a per-item gate and an NCHW image are all matrices. */
typedef struct {
    void *data;
    int64_t dtype, group_rows, group_stride, row_stride, col_stride;
} as_matrix;

enum { AS_MAX_EPILOGUE_OPS = 6, AS_MAX_PRODUCTS = 3 };
enum as_epilogue_kind { AS_ADD, AS_MUL, AS_SCALE, AS_RELU, AS_SILU, AS_GELU, AS_GELU_TANH };

typedef struct {
    int64_t kind;
    double scalar;     /* AS_SCALE */
    as_matrix operand; /* AS_ADD, AS_MUL */
} as_epilogue_op;

/* Applied to a tile of the result while it is still in cache: `count` ops in order, then the store to `out`. */
typedef struct {
    as_matrix out;
    int64_t count;
    as_epilogue_op ops[AS_MAX_EPILOGUE_OPS];
} as_epilogue;

/* One format's functions, from a library of its own. packed/packed.h says what they do. */
struct as_packed_rows;
struct as_few_rows;
typedef void as_unpacker(const struct as_packed_rows *from, void *to, int64_t row_step, int64_t dtype);
typedef void as_packed_dot(const struct as_packed_rows *b, const struct as_few_rows *a, float *sums, int64_t row_step);

/* How to read a weight whose dtype is AS_PACKED. Its values are numbered through all its blocks. Strides count them,
   and `first` is the number of the one at index 0. A format that keeps its scales apart has one for each `span` values.
   `dot` may be null, and serves up to `dot_rows` rows. Unless they are null, `dot_one` and `dot_two` serve one row
   and two in its place. */
typedef struct {
    as_unpacker *unpack;
    as_packed_dot *dot, *dot_one, *dot_two;
    const float *scales;
    int64_t dot_rows, span, first, block_values, block_bytes;
} as_packing;

/* b is [k, n], read in place: b_k_stride is 1 for a Linear's weight, and must be for a packed one. With b_group_stride
   not 0, each group of a's rows has a b of its own. */
typedef struct {
    const void *b;
    int64_t n, b_dtype, b_k_stride, b_n_stride, b_group_stride;
    as_packing packing;
    const char *panels; /* for a matmul in integers: null, or what as_quantize_panels has made of b */
    as_epilogue epilogue;
} as_product;

/* The inner loops of a matmul in 8-bit integers, from a library of their own. int8/int8.h says what they do. */
struct as_quantizing;
struct as_integer_factors;
typedef void as_quantizer(const struct as_quantizing *job);
typedef void as_integer_multiplier(float *sums, int64_t row_step, int add, const struct as_integer_factors *factors);
typedef struct {
    as_quantizer *quantize;
    as_integer_multiplier *multiply;
    int64_t lane_values, token_lanes;
} as_integer_loops;

/* `count` products of one [m, k] matrix. No output overlaps a, and no product reads another's. With a and b both in
   bfloat16, a CPU's paired instruction may be used, which takes subnormal numbers for 0. With `integers`, it
   multiplies in those; then k is not 0, and there is one b for all rows. Unless it is 0, `item_rows` is the rows
   of one item of the batch, and there is one b for all rows too. */
typedef struct {
    int64_t m, k, variant, item_rows;
    as_integer_loops integers;
    as_matrix a;
    int64_t count;
    as_product products[AS_MAX_PRODUCTS];
} as_matmul_args;

/* The rows of a before ends[g], from the end before it, are multiplied by group g of b. Later rows are multiplied by
   zeros. a and the epilogue's matrices each have all their rows in one group. */
typedef struct {
    int64_t m, k, groups;
    const int64_t *ends;
    as_matrix a;
    as_product product;
} as_grouped_matmul_args;

/* Writes a matrix, which may be AS_PACKED, to dense rows of `out_dtype`. With `quantize`, which must give bytes with a
   sign, the matrix is one slice of int8/int8.h: each row is filled up to whole chunks, and has one of `scales`. */
typedef struct {
    int64_t rows, cols;
    const void *data;
    int64_t dtype, row_stride, col_stride;
    as_packing packing;
    as_quantizer *quantize;
    float *scales;
    void *out;
    int64_t out_dtype;
} as_operand_args;
as_step as_write_operand;

typedef struct {
    void *data;
    int64_t dtype, strides[4];
} as_tensor4;

/* query [batch, heads, queries, depth], key and value [batch, kv_heads, keys, depth or value_depth], out like query;
   their last strides are 1. mask.data may be null; a mask is [batch, heads, queries, keys] with any strides, AS_BOOL
   (true attends) or additive. Keys after the last one that any query may see are not read, nor are whole blocks of
   keys before the first. With `may_round` and bfloat16 inputs, a CPU's paired instruction may be used, for which the
   softmax's weights are rounded to bfloat16. The fields after it are 0, except for paged attention. */
typedef struct {
    int64_t batch, heads, kv_heads, queries, keys, depth, value_depth, causal;
    double scale;
    as_tensor4 query, key, value, mask, out;
    int64_t may_round;
    int64_t past, window;  /* with `causal`, query i sees the keys up to past + i; or only the last `window` of those */
    const int64_t *rows;   /* key j is row rows[j] of `key`, or if that is negative, row -1 - rows[j] of `new_key` */
    as_tensor4 new_key, new_value;
} as_attention_args;

/* Causal attention for several requests, whose queries lie end to end in `all`, a batch of one. So do their `rows`.
   Both lists of starts begin with 0 and end with the total. A request has at least as many keys as queries, and its
   last query sees its last key. The pages, all.key and all.value, have `page_rows` rows, and the new keys and values
   a row for each query; all four have one dtype. Starts or rows that break this give AS_OUT_OF_BOUNDS. */
typedef struct {
    as_attention_args all;
    int64_t requests, page_rows;
    const int64_t *query_starts, *key_starts;
} as_paged_attention_args;

/* GroupNorm's statistics of x [batch, channels, height, width] (any strides), folded with weight and bias (dense, of
   `affine_dtype`) so that the norm is x * scale + shift. `scale` and `shift` are dense [batch, channels].
   Unless `out` is null, it gets the norm itself. Then both it and x are dense floats in that order. */
typedef struct {
    int64_t batch, channels, height, width, groups, affine_dtype;
    double eps;
    as_tensor4 x;
    const void *weight, *bias;
    float *scale, *shift, *out;
} as_group_stats_args;

/* What a 3-d convolution has more: x is `count` frames, and the weight as many `planes`. All 0 for a 2-d one. */
typedef struct {
    int64_t count, planes, out, stride, pad, dilation, x_stride, weight_stride;
} as_frames;

/* A convolution with one group. x is [batch, channels, height, width] and the weight [filters, channels, kernel_h,
   kernel_w], both with any strides. Before padding, x goes through x * scale + shift (unless scale is null), SiLU (if
   `silu`) and nearest upsampling by `upsample`. Padding below and to the right is whatever out_h and out_w imply.
   The epilogue's rows are output pixels, a group to an item, and its columns are filters. A packed weight has a byte
   for each value, and is dense in torch's order or channels last. For both depthwise kernels each filter has one
   channel of its own, and the weight is dense floats in torch's order. */
typedef struct {
    int64_t batch, channels, height, width, filters, kernel_h, kernel_w, out_h, out_w;
    int64_t stride_h, stride_w, pad_top, pad_left, dilation_h, dilation_w, variant;
    const float *scale, *shift;
    int64_t silu, upsample;
    as_tensor4 x, weight;
    as_packing packing;
    as_frames frames;
    as_epilogue epilogue;
} as_conv_args;

/* Writes the first `count` values of a packed weight to `out`. */
typedef struct {
    int64_t count;
    const void *data;
    as_packing packing;
    float *out;
} as_unpack_args;

/* Both kernels write a copy of a weight in 8-bit integers to `out`, and do nothing if that is null. The weight is
   `groups` times [k, n], and is not packed. Panels are 64-byte aligned and of one
   group, for a matmul with these `integers`, and take
   4 * (slices + lanes) bytes for each column, with n rounded up to 64. Blocks are Q8_0's, with k a multiple of 32. */
typedef struct {
    int64_t groups, k;
    char *out;
    as_integer_loops integers;
    as_product weight;
} as_quantize_args;

as_step as_quantize_panels, as_quantize_blocks;
as_workspace_bytes as_quantize_panels_workspace;

/* With `variant` 0, a kernel chooses its form by shape. Tests force one with another number, where it suits. */
as_step as_matmul, as_grouped_matmul, as_attention, as_group_stats, as_conv, as_depthwise, as_depthwise_planar, as_unpack;
as_workspace_bytes as_matmul_workspace, as_grouped_matmul_workspace, as_attention_workspace;
as_step as_paged_attention;
as_workspace_bytes as_paged_attention_workspace;
as_workspace_bytes as_group_stats_workspace, as_conv_workspace, as_depthwise_workspace, as_depthwise_planar_workspace;

/* What a type is computed in. A bool is a float that is 0 or 1. */
enum as_kind { AS_FLOAT, AS_DOUBLE, AS_INTEGER };

/* What a loop does with its results: it stores them, or reduces or scans them. */
enum as_finish { AS_STORE, AS_SUM, AS_PROD, AS_MAX, AS_MIN, AS_ARGMAX, AS_ARGMIN, AS_CUMSUM };

enum { AS_MAX_SLOTS = 128 };

/* What a loop's instruction does. An instruction is one word, whose bytes are an as_instruction of loops/loop.h. */
enum as_opcode {
    /* Arithmetic on floats that stay in registers, which loops/interpreter.c spells out. */
    AS_OP_LOAD, AS_OP_STORE, AS_OP_PLUS, AS_OP_MINUS, AS_OP_TAKEN_FROM, AS_OP_TIMES, AS_OP_OVER, AS_OP_TIMES_PLUS,
    AS_OP_PLUS_PRODUCT, AS_OP_AS_BFLOAT16,
    /* Functions from memory to memory, with torch's names and meanings. The condition is the last operand of `where`. */
    AS_OP_NEG, AS_OP_ABS, AS_OP_SIGN, AS_OP_RECIPROCAL, AS_OP_SQRT, AS_OP_RSQRT, AS_OP_EXP, AS_OP_EXPM1, AS_OP_LOG,
    AS_OP_LOG1P, AS_OP_SIN, AS_OP_COS, AS_OP_TANH, AS_OP_ERF, AS_OP_SIGMOID, AS_OP_RELU, AS_OP_SILU, AS_OP_GELU,
    AS_OP_GELU_TANH, AS_OP_FLOOR, AS_OP_CEIL, AS_OP_ROUND, AS_OP_TRUNC, AS_OP_ADD, AS_OP_SUB, AS_OP_MUL, AS_OP_DIV,
    AS_OP_FLOOR_DIVIDE, AS_OP_REMAINDER, AS_OP_FMOD, AS_OP_POW, AS_OP_MAXIMUM, AS_OP_MINIMUM, AS_OP_EQ, AS_OP_NE,
    AS_OP_LT, AS_OP_LE, AS_OP_GT, AS_OP_GE, AS_OP_BITWISE_NOT, AS_OP_BITWISE_AND, AS_OP_BITWISE_OR, AS_OP_BITWISE_XOR,
    AS_OP_WHERE,
    /* What models do most to floats, as one function: a * b + c, a * b + c * d, and b times an activation of a. */
    AS_OP_AFFINE, AS_OP_ADD_PRODUCTS, AS_OP_GATED_SILU, AS_OP_GATED_GELU, AS_OP_GATED_GELU_TANH,
    /* The C library's slower and more exact versions, for floats whose last bit matters. */
    AS_OP_EXACT_LOG, AS_OP_EXACT_LOG1P, AS_OP_EXACT_SIN, AS_OP_EXACT_COS,
    /* Casts. Only a float becomes a float16, and only an integer a narrower one. */
    AS_OP_TO_FLOAT32, AS_OP_TO_FLOAT64, AS_OP_TO_INT64, AS_OP_TO_BOOL, AS_OP_TO_FLOAT16, AS_OP_TO_INT32, AS_OP_TO_INT16,
    AS_OP_TO_INT8, AS_OP_TO_UINT8,
    /* Work on whole rows of floats. The second operand is a norm's epsilon. */
    AS_OP_LAYER_NORM, AS_OP_RMS_NORM, AS_OP_SOFTMAX, AS_OP_ROTATE_HALVES, AS_OP_ROTATE_PAIRS
};

typedef struct {
    char *data;
    int64_t dtype, strides[];
} as_operand;

/* `words` holds the shape, whose last two dimensions are a tile's, then `count` as_operands, then the instructions.
   Those number their slots through the operands, the scratch tiles and the temporaries, and leave the result in slot 0.
   With no instructions, the result is operand 1. A finish other than AS_STORE works along the last dimension; or with
   `down`, which is for the sum, maximum or minimum of floats, along the second last. Only with AS_STORE may a size be 0. */
typedef struct {
    int64_t finish, down, kind, instructions, scratch_tiles, temporaries, tile_rows, tile_columns, rank, count, words[];
} as_loop_args;

/* `words` holds the shape and then as_operands: the tensor that is walked in order, the table, and the indices. After
   them come the size and the stride of each dimension of the table that an index addresses. */
typedef struct {
    int64_t check_first; /* write nothing unless every index is in bounds, as for a table that the caller keeps */
    int64_t wrap, rank, count, words[];
} as_index_args;

/* x is dense [rows, length], of an as_kind. `out` is dense [rows, count], and gets the positions of each row's first
   `count` elements in order. NaN is the greatest. With count equal to length, the sort is stable. No size is 0. */
typedef struct {
    int64_t rows, length, count, kind, descending;
    const void *x;
    int64_t *out;
} as_argsort_args;

/* x is dense [outer, length, inner], and `out` [outer, count, inner]. Its position j is the sum over t of
   weights[t][j] times x's position indices[t][j]. Those two are dense [taps, count], with 2 or 4 taps. No size is 0. */
typedef struct {
    int64_t outer, length, inner, count, taps;
    const int64_t *indices;
    const float *x, *weights;
    float *out;
} as_resample_args;

/* `second` resamples the result of `first` along the next dimension inwards. That result is never whole in memory, so
   first.out and second.x are not used. */
typedef struct {
    as_resample_args first, second;
} as_resample_twice_args;

as_step as_resample, as_resample_twice, as_loop, as_index_read, as_index_write, as_index_add, as_argsort;
as_workspace_bytes as_resample_twice_workspace, as_loop_workspace, as_argsort_workspace;

typedef struct {
    as_step *run;
    as_workspace_bytes *workspace; /* may be null */
    int64_t first_word;            /* where its arguments start */
    int64_t beside;                /* whether it may run at the same time as the step before, which then has a 0 here */
} as_plan_step;

/* Before the run, words[word] is increased by buffers[buffer]: an address, or a number that depends on the call's
   sizes. Buffer -1 is the arena. */
typedef struct {
    int64_t word, buffer;
} as_relocation;

typedef struct {
    const as_plan_step *steps;
    const int64_t *words;
    const as_relocation *relocations;
    int64_t step_count, word_count, relocation_count;
} as_plan;

/* Where as_run gets its threads; without a pool it uses the caller's alone. This is the type of torch_parallel_for in
   torch's stable C interface. It cuts [begin, end) into equal shares of at least `grain`, and runs them all at once. */
typedef int32_t as_parallel_for(int64_t begin, int64_t end, int64_t grain, void (*run)(int64_t, int64_t, void *),
                                void *context);
void as_use_pool(as_parallel_for *parallel_for);

/* The bytes in one core's first two levels of data cache, or 0 for a usual size. They decide how a matmul is cut into
   slices, and so how it rounds: call this before any plan runs. */
void as_use_caches(int64_t l1_bytes, int64_t l2_bytes);

/* Runs a plan on up to `threads` of the pool's threads and returns an as_status. The plan is not written to, so
   threads may share it. The arena (64-byte aligned) and the workspace belong to the calling thread and serve its later
   calls. `seconds`, unless null, gets each step's time. */
int64_t as_run(const as_plan *plan, void *const *buffers, int64_t arena_bytes, int64_t threads, double *seconds);

/* A log's entry has the time since the entry before it. For AS_TASK that is a task's time. Any other marks the start
   of a step or of a phase, and has the leader's time alone. */
enum as_entry_kind { AS_STEP, AS_STEP_BESIDE, AS_PHASE, AS_TASK };
typedef struct {
    int64_t kind, bytes;
    double seconds;
} as_log_item;

/* `count` goes on past `capacity`, but no more entries are written. */
typedef struct {
    as_log_item *entries;
    int64_t capacity, count;
} as_logbook;

/* As as_run, with the work divided for `threads`, but all done by the caller, who logs it. For a model of more cores. */
int64_t as_rehearse(const as_plan *plan, void *const *buffers, int64_t arena_bytes, int64_t threads, as_logbook *log);

/* Frees the calling thread's arena and workspace. */
void as_release(void);

/* For timing: drops this memory from every cache of the CPU. Only on x86-64 and on 64-bit Arm under Linux. */
void as_evict(const char *data, int64_t bytes);
