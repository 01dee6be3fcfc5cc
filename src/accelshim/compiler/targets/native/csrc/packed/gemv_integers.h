/* Chooses the template of an as_packed_dot in integers. AS_DOT is as in int8/dot.h. AS_SUITS_WIDE is whether the format
   and the length of a row are such as gemv_wide.h reads. */
#include "int8/dot.h"

#if AS_ROWS > 2
#include "packed/gemv_lanes.h"
#elif AS_SUITS_WIDE && AS_DOT == AS_DOT_AVX512VNNI && defined(__AVX512BW__) && !defined(AS_PORTABLE_DOT)
#include "packed/gemv_wide.h"
#else
#define AS_INTEGERS 1
#include "packed/gemv_codes.h"
#endif
