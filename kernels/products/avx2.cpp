#include "body.h"

#ifdef PTQ_X86_64
#include "lanes/avx2.h"

#include "decode_loops.h"
#include "float_loops.h"
#include "pack_loops.h"

namespace ptq::products {
namespace {

using Sums = __m256i;
constexpr size_t kLanes = 8, kRows = 6, kVectors = 2;

PTQ_INLINE Sums broadcast(int32_t pair) { return _mm256_set1_epi32(pair); }
PTQ_INLINE Sums load_sums(const int32_t* at) { return _mm256_loadu_si256(reinterpret_cast<const Sums*>(at)); }
PTQ_INLINE void store_sums(int32_t* at, Sums sums) { _mm256_storeu_si256(reinterpret_cast<Sums*>(at), sums); }
PTQ_INLINE Sums load_words(const int16_t* at) { return _mm256_loadu_si256(reinterpret_cast<const Sums*>(at)); }

PTQ_INLINE Sums load_words(const int8_t* at) {
  return _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)));
}

PTQ_INLINE Sums add_words(Sums sums, Sums a, Sums b, int16_t) {
#if defined(__GNUC__)
  // All 16 registers are in use, and left to itself GCC would spill sums to memory.
  const Sums products = _mm256_madd_epi16(a, b);
  __asm__ volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
#else
  return _mm256_add_epi32(sums, _mm256_madd_epi16(a, b));
#endif
}

}  // namespace
}  // namespace ptq::products

#include "multiply_loops.h"

const ptq::products::Body ptq::products::kAvx2Body = {
    pack, multiply_tile<false>, attend, attend_back, decode, multiply_floats, substitute};
#endif
