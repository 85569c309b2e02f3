// Attention for one new token, over cached keys and values in float32 or bf16. It waits for memory, so it reads each once.
#pragma once

#include "attention_loops.h"
#include "bf16.h"

namespace ptq {
namespace {

// Some rows of the cache as float32, for which bf16 needs the `room`.
PTQ_INLINE const float* cached_rows(const products::Decoding& job, const void* all, size_t start, size_t count, float* room) {
  if (!job.is_bf16) return static_cast<const float*>(all) + start;
  const uint16_t* values = static_cast<const uint16_t*>(all) + start;
  for (size_t at = 0; at < count; ++at) room[at] = widened(values[at]);
  return room;
}

void decode(const products::Decoding& job, size_t key_head, float* scratch) {
  const size_t width = job.width, padded = (job.keys + kQueries - 1) / kQueries * kQueries;
  const size_t base = key_head * job.head_stride;
  const float* queries = job.queries + key_head * job.group * width;
  float *room = scratch, *scores = scratch + kQueries * width, *outputs = job.outputs + key_head * job.group * width;
  for (size_t first = 0; first < job.keys; first += kQueries) {
    const size_t count = job.keys - first < kQueries ? job.keys - first : kQueries;
    const float* keys = cached_rows(job, job.key_values, base + first * width, count * width, room);
    for (size_t query = 0; query < job.group; ++query) {
      for (size_t key = 0; key < count; ++key) {
        Floats sum(0.0f);
        for (size_t at = 0; at < width; at += kLanes) {
          sum = multiply_add(load(queries + query * width + at), load(keys + key * width + at), sum);
        }
        scores[query * padded + first + key] = sum_lanes(sum) * (job.scale * kLog2E);
      }
    }
  }
  for (float* own = scores; own < scores + job.group * padded; own += padded) {
    float peak = own[0];
    for (size_t key = 1; key < job.keys; ++key) peak = own[key] > peak ? own[key] : peak;
    for (size_t key = job.keys; key < padded; ++key) own[key] = -INFINITY;
    Floats sums(0.0f);
    for (float* at = own; at < own + padded; at += kLanes) {
      store(at, two_to_the(load(at) - Floats(peak)));
      sums = sums + load(at);
    }
    const Floats share(1 / sum_lanes(sums));
    for (float* at = own; at < own + padded; at += kLanes) store(at, load(at) * share);
  }
  for (size_t first = 0; first < job.keys; first += kQueries) {
    const size_t count = job.keys - first < kQueries ? job.keys - first : kQueries;
    const float* values = cached_rows(job, job.values, base + first * width, count * width, room);
    multiply(outputs, job.group, width, {scores + first, padded, 1}, values, count, first > 0);
  }
}

}  // namespace
}  // namespace ptq
