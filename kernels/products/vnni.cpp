#include "body.h"

#ifdef PTQ_X86_64
#include "lanes/avx512.h"

#include "attention_loops.h"
#include "pack_loops.h"

namespace ptq::products {
namespace {

using Sums = __m512i;
constexpr size_t kLanes = 16, kRows = 6, kVectors = 4;

PTQ_INLINE Sums broadcast(int32_t pair) { return _mm512_set1_epi32(pair); }
PTQ_INLINE Sums load_sums(const int32_t* at) { return _mm512_loadu_si512(at); }
PTQ_INLINE void store_sums(int32_t* at, Sums sums) { _mm512_storeu_si512(at, sums); }
PTQ_INLINE Sums load_pairs(const int16_t* at) { return _mm512_loadu_si512(at); }

PTQ_INLINE Sums load_pairs(const int8_t* at) {
  return _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
}

PTQ_INLINE Sums add_pair_products(Sums sums, Sums a, Sums b) {
#if defined(__GNUC__)
  // With the intrinsic, GCC copies each sum to another register and back.
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return _mm512_dpwssd_epi32(sums, a, b);
#endif
}

}  // namespace
}  // namespace ptq::products

#include "multiply_loops.h"

const ptq::products::Body ptq::products::kVnniBody = {pack, multiply_tile, attend, attend_back};
#endif
