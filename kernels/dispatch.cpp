#include "dispatch.h"

#include <stdexcept>

#if defined(PTQ_X86_64) && defined(_MSC_VER)
#include <immintrin.h>
#include <intrin.h>
#endif

namespace ptq {
namespace {

#if defined(PTQ_X86_64) && defined(_MSC_VER)

enum Register { kEbx = 1, kEcx = 2 };

bool cpuid_bit(int leaf, Register where, int bit) {
  int registers[4];
  __cpuid(registers, 0);
  if (registers[0] < leaf) return false;
  __cpuidex(registers, leaf, 0);
  return (registers[where] >> bit) & 1;
}

// The operating system has to save the wider registers too.
bool system_saves(unsigned state) { return cpuid_bit(1, kEcx, 27) && (_xgetbv(0) & state) == state; }

bool has_avx2() { return system_saves(0x06) && cpuid_bit(7, kEbx, 5) && cpuid_bit(1, kEcx, 12); }
bool has_avx512() { return system_saves(0xE6) && cpuid_bit(7, kEbx, 16) && cpuid_bit(7, kEbx, 30); }

#elif defined(PTQ_X86_64)

bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool has_avx512() { return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"); }

#endif

std::vector<const Body*> detect_bodies() {
  std::vector<const Body*> bodies;
#if defined(PTQ_X86_64)
  if (has_avx512()) bodies.push_back(&kAvx512Body);
  if (has_avx2()) bodies.push_back(&kAvx2Body);
#elif defined(PTQ_ARM64)
  bodies.push_back(&kNeonBody);
#endif
  bodies.push_back(&kPortableBody);
  return bodies;
}

}  // namespace

const std::vector<const Body*>& usable_bodies() {
  static const std::vector<const Body*> bodies = detect_bodies();
  return bodies;
}

const Body& find_body(const std::string& name) {
  for (const Body* body : usable_bodies()) {
    if (name == body->name) return *body;
  }
  throw std::invalid_argument("This processor cannot run the kernel body '" + name + "'.");
}

}  // namespace ptq
