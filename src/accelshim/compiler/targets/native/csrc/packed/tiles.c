/* Tiles of packed weights for the other kernels, and whole tensors for what is no matmul or convolution. */
#include "packed/packed.h"
#include "team/team.h"

enum { PIECE = 256, PIECE_STEP = PIECE + AS_LINE / 4 }; /* floats; AS_LANES such rows fit the first-level cache */

void as_unpack_transposed(float *to, int64_t row_step, as_packed_rows from, int paired) {
    _Alignas(AS_LINE) float staged[AS_LANES * PIECE_STEP];
    int64_t together = paired ? 2 : 1;
    for (int64_t row = 0; row < from.count; row += AS_LANES)
        for (int64_t at = 0; at < from.length; at += PIECE * together) {
            as_packed_rows piece = from;
            piece.first += row * from.stride + at;
            piece.count = as_min(AS_LANES, from.count - row), piece.length = as_min(PIECE * together, from.length - at);
            from.packing->unpack(&piece, staged, PIECE_STEP * together, paired ? AS_BF16 : AS_F32);
            as_read_block(to + at / together * row_step + row, row_step, &(as_view){staged, AS_F32, 1, PIECE_STEP},
                          piece.length / together, piece.count);
        }
}

void as_prefetch_packed(as_lookahead *ahead, as_packed_rows rows) {
    int64_t values = rows.packing->block_values, bytes = rows.packing->block_bytes;
    as_view view = {(void *)(rows.data + rows.first / values * bytes), AS_BOOL, rows.stride / values * bytes, 1};
    as_prefetch_later(ahead, &view, rows.count, as_ceil_div(rows.first % values + rows.length, values) * bytes);
}

static void unpack_share(const as_team *team, const void *pointer, as_task task) {
    const as_unpack_args *args = pointer;
    as_range share = as_split(task, args->count, PIECE);
    int64_t whole = (share.end - share.begin) / AS_RUN * AS_RUN;
    as_packed_rows part = {args->data, &args->packing, args->packing.first + share.begin, 0, 1, whole};
    if (whole) args->packing.unpack(&part, args->out + share.begin, 0, AS_F32);
    part.first += whole, part.length = share.end - share.begin - whole;
    if (part.length) {
        _Alignas(AS_LINE) float last[AS_RUN];
        args->packing.unpack(&part, last, 0, AS_F32);
        __builtin_memcpy(args->out + share.begin + whole, last, 4 * (uint64_t)part.length);
    }
}

void as_unpack(const as_team *team, const void *pointer) {
    const as_unpack_args *args = pointer;
    as_share_evenly(team, unpack_share, args, as_ceil_div(args->count, PIECE), 5 * args->count);
}
