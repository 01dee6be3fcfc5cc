/* The int8 matmul on AVX2 without VNNI, whose instruction for bytes gives 16-bit sums of two products.

   Widening each of those would cost as much as the multiplication. So a group of 8 products is summed in 16 bits, and
   the operands are rounded to numbers for which that is always exact:

   - The instruction saturates. A weight with its bias is at most 255, so the two values of a token that it takes
     together may add up to 128.
   - The additions wrap around, which is harmless if the group's true sum fits 16 bits. That sum is at most the product
     of the two groups' Euclidean norms, so each norm has a limit.

   Rotated values are much alike in size, so these limits cost a row of weights little. A token gains: the instruction
   that widens a sum also multiplies it, which gives each group of a token a scale of its own for nothing. Groups of 16
   are an eighth faster, but round a token with a large mean too coarsely.

   The lanes of a chunk are dealt in turn into SETS. The low halves of a set's lanes are one group, and the high halves
   another. */
#pragma once

#include "int8/dot.h"

enum { SETS = 4, GROUP_VALUES = AS_ROTATED / (2 * SETS) };

/* The norms before rounding, which adds less than 2 to each. */
enum { WEIGHT_NORM = 190, TOKEN_NORM = 168 };
_Static_assert((WEIGHT_NORM + 2) * (TOKEN_NORM + 2) < 32767, "a group's sum must fit 16 bits");

/* A group's scale is its row's times a whole number, from 1 up to about this. */
enum { MOST_MULTIPLIER = 336 };
_Static_assert(AS_INT8_SLICE / GROUP_VALUES * (MOST_MULTIPLIER + 2) < 1 << 16, "a slice's sum must fit 32 bits");

/* A chunk of a token is its CHUNK_LANES, the offset at which each set's sums start, and each set's multipliers. */
enum { OFFSETS = CHUNK_LANES, MULTIPLIERS = OFFSETS + SETS, TOKEN_LANES = MULTIPLIERS + SETS };
