#include "body.h"

#ifdef PTQ_X86_64
#include "lanes/avx512.h"

#include "byte_loops.h"
#include "decode_loops.h"
#include "float_loops.h"

namespace ptq::products {
namespace {

using Sums = __m512i;
constexpr size_t kLanes = 16, kRows = 6, kVectors = 4;

PTQ_INLINE Sums broadcast(int32_t pair) { return _mm512_set1_epi32(pair); }
PTQ_INLINE Sums load_sums(const int32_t* at) { return _mm512_loadu_si512(at); }
PTQ_INLINE void store_sums(int32_t* at, Sums sums) { _mm512_storeu_si512(at, sums); }
PTQ_INLINE Sums load_words(const int16_t* at) { return _mm512_loadu_si512(at); }

PTQ_INLINE Sums load_words(const int8_t* at) {
  return _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
}

PTQ_INLINE Sums add_words(Sums sums, Sums a, Sums b, int16_t) {
#if defined(__GNUC__)
  // With the intrinsic, GCC copies each sum to another register and back.
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return _mm512_dpwssd_epi32(sums, a, b);
#endif
}

PTQ_INLINE Sums load_words(const TwoBytes* at) { return _mm512_xor_si512(_mm512_loadu_si512(at), _mm512_set1_epi8(-128)); }

PTQ_INLINE Sums add_words(Sums sums, Sums a, Sums b, TwoBytes) {
#if defined(__GNUC__)
  __asm__("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#else
  return _mm512_dpbusd_epi32(sums, b, a);
#endif
}

}  // namespace
}  // namespace ptq::products

#include "multiply_loops.h"

const ptq::products::Body ptq::products::kVnniBody = {
    pack_any, multiply_tile<true>, attend, attend_back, decode, multiply_floats, substitute};
#endif
