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
  // The simplest operations, which every vector pipe can run.
  return run_chains(rounds, [](Floats* chains, Floats) {
    for (int i = 0; i < kChains; i += 2) {
      // Each pair feeds itself, which stops the compiler from seeing that the values have settled.
      chains[i] = from_bits(to_bits(chains[i]) & to_bits(chains[i + 1]));
      chains[i + 1] = from_bits(larger(to_bits(chains[i + 1]), to_bits(chains[i])));
    }
  });
}

}  // namespace
}  // namespace ptq
