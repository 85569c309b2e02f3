// bf16 is the high half of a float32, and is held in a uint16_t.
#pragma once

#include <stdint.h>
#include <string.h>

#include "inline.h"

namespace ptq {
namespace {

PTQ_INLINE float widened(float value) { return value; }

PTQ_INLINE float widened(uint16_t bf16) {
  const uint32_t bits = uint32_t{bf16} << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// To nearest, and to even on a tie.
PTQ_INLINE uint16_t narrowed(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return static_cast<uint16_t>((value == value ? bits + 0x7FFF + (bits >> 16 & 1) : 0x7FC00000) >> 16);
}

}  // namespace
}  // namespace ptq
