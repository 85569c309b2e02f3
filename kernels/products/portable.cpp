// The body that defines the others. It has the lanes of the widest, so that any machine tests that layout.
#if defined(__GNUC__)
#include "lanes/generic.h"
#else
#include "lanes/scalar.h"
#endif

#include "byte_loops.h"
#include "decode_loops.h"
#include "float_loops.h"

namespace ptq::products {
namespace {

constexpr size_t kLanes = 16, kRows = 6, kVectors = 4;

struct Sums {
  uint32_t lanes[kLanes];
};

Sums broadcast(int32_t pair) {
  Sums all;
  for (uint32_t& lane : all.lanes) lane = static_cast<uint32_t>(pair);
  return all;
}

Sums load_sums(const int32_t* at) {
  Sums sums;
  memcpy(&sums, at, sizeof sums);
  return sums;
}

void store_sums(int32_t* at, const Sums& sums) { memcpy(at, &sums, sizeof sums); }

template <class Code>
Sums load_words(const Code* at) {
  Sums pairs;
  for (size_t i = 0; i < kLanes; ++i) {
    pairs.lanes[i] = static_cast<uint16_t>(at[2 * i]) | static_cast<uint32_t>(at[2 * i + 1]) << 16;
  }
  return pairs;
}

Sums add_words(Sums sums, const Sums& a, const Sums& b, int16_t) {
  const auto times = [](uint32_t x, uint32_t y) {
    return static_cast<uint32_t>(static_cast<int16_t>(x) * static_cast<int16_t>(y));
  };
  for (size_t i = 0; i < kLanes; ++i) {
    sums.lanes[i] += times(a.lanes[i], b.lanes[i]) + times(a.lanes[i] >> 16, b.lanes[i] >> 16);
  }
  return sums;
}

Sums load_words(const TwoBytes* at) {
  Sums words;
  memcpy(&words, at, sizeof words);
  for (uint32_t& lane : words.lanes) lane ^= 0x80808080;
  return words;
}

Sums add_words(Sums sums, const Sums& a, const Sums& b, TwoBytes) {
  for (size_t i = 0; i < kLanes; ++i) {
    for (size_t shift = 0; shift < 32; shift += 8) {
      sums.lanes[i] += static_cast<uint32_t>(static_cast<int8_t>(a.lanes[i] >> shift)) * (b.lanes[i] >> shift & 0xFF);
    }
  }
  return sums;
}

}  // namespace
}  // namespace ptq::products

#include "multiply_loops.h"

const ptq::products::Body ptq::products::kPortableBody = {
    pack_any, multiply_tile<true>, attend, attend_back, decode, multiply_floats, substitute};
