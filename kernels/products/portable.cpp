// The body that defines the others. It has the lanes of the widest, so that any machine tests that layout.
#if defined(__GNUC__)
#include "lanes/generic.h"
#else
#include "lanes/scalar.h"
#endif

#include "attention_loops.h"
#include "pack_loops.h"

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
Sums load_pairs(const Code* at) {
  Sums pairs;
  for (size_t i = 0; i < kLanes; ++i) {
    pairs.lanes[i] = static_cast<uint16_t>(at[2 * i]) | static_cast<uint32_t>(at[2 * i + 1]) << 16;
  }
  return pairs;
}

Sums add_pair_products(Sums sums, const Sums& a, const Sums& b) {
  const auto times = [](uint32_t x, uint32_t y) {
    return static_cast<uint32_t>(static_cast<int16_t>(x) * static_cast<int16_t>(y));
  };
  for (size_t i = 0; i < kLanes; ++i) {
    sums.lanes[i] += times(a.lanes[i], b.lanes[i]) + times(a.lanes[i] >> 16, b.lanes[i] >> 16);
  }
  return sums;
}

}  // namespace
}  // namespace ptq::products

#include "multiply_loops.h"

const ptq::products::Body ptq::products::kPortableBody = {pack, multiply_tile, attend, attend_back};
