// Measures the vector limit that the benchmark compares the kernel with: chains of operations that stay in
// registers and do not wait for each other. Include a lane header first.
#pragma once

#include "body.h"

namespace ptq {
namespace {

// Twelve chains cover the latency of every pipe, and fit in AVX2's sixteen registers.
constexpr int kChains = 12;

template <class Round>
double run_chains(size_t rounds, Round round) {
  // Volatile, so that the compiler can neither merge the chains nor drop them.
  volatile float opaque = 0.5f;
  const Floats half(static_cast<float>(opaque));
  Floats chains[kChains];
  for (Floats& chain : chains) chain = Floats(static_cast<float>(opaque));
  for (size_t i = 0; i < rounds; ++i) round(chains, half);
  for (const Floats& chain : chains) opaque = sum_lanes(chain);
  return static_cast<double>(rounds) * kChains * kLanes;
}

double probe(Probe kind, size_t rounds) {
  if (kind == Probe::kMultiplyAdd) {
    return run_chains(rounds, [](Floats* chains, Floats half) {
      for (int i = 0; i < kChains; ++i) chains[i] = multiply_add(chains[i], half, half);
    });
  }
  if (kind == Probe::kSquareRoot) {
    return run_chains(rounds, [](Floats* chains, Floats half) {
      for (int i = 0; i < kChains; ++i) chains[i] = square_root(chains[i] + half);
    });
  }
  // Multiply-adds, additions and integer operations, which between them fill every vector pipe.
  // Nine chains leave registers for the rest, and take 18 operations a round.
  return 18.0 / kChains * run_chains(rounds, [](Floats* chains, Floats half) {
    const auto bits = to_bits(half);
    for (int i = 0; i < 9; i += 3) {
      chains[i] = multiply_add(chains[i], half, half);
      chains[i + 1] = chains[i + 1] + half;
      chains[i + 2] = from_bits(larger((to_bits(chains[i + 2]) + bits) & to_bits(chains[i]), bits) - bits);
    }
  });
}

}  // namespace
}  // namespace ptq
