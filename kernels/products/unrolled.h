// Sums stay in registers only if the loops over them are unrolled.
#pragma once

#include "inline.h"

#if defined(__GNUC__)
#define PTQ_UNROLLED _Pragma("GCC unroll 8")
#else
#define PTQ_UNROLLED
#endif
