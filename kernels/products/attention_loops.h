// Float32 attention and its gradients, for one head. Include a lane header first.
//
// Queries go a block at a time, and lie along the lanes, so that no softmax has to add across them. A causal block
// reads only the keys up to its last query, where torch's kernel reads up to 512 more.
#pragma once

#include <math.h>
#include <string.h>

#include "job.h"
#include "unrolled.h"

namespace ptq {
namespace {

using products::kQueries;
constexpr float kLog2E = 1.44269504f;

struct Strided {
  const float* values;
  size_t row_stride, depth_stride;
};

template <size_t kRows>
PTQ_INLINE void add_rows(float* out, size_t width, Strided left, const float* right, size_t depth, bool adds) {
  Floats sums[kRows][2];
  PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    PTQ_UNROLLED for (size_t v = 0; v < 2; ++v) sums[r][v] = adds ? load(out + r * width + v * kLanes) : Floats(0.0f);
  }
  for (size_t at = 0; at < depth; ++at) {
    const Floats low = load(right + at * width), high = load(right + at * width + kLanes);
    PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
      const Floats factor(left.values[r * left.row_stride + at * left.depth_stride]);
      sums[r][0] = multiply_add(factor, low, sums[r][0]);
      sums[r][1] = multiply_add(factor, high, sums[r][1]);
    }
  }
  PTQ_UNROLLED for (size_t r = 0; r < kRows; ++r) {
    PTQ_UNROLLED for (size_t v = 0; v < 2; ++v) store(out + r * width + v * kLanes, sums[r][v]);
  }
}

// out [rows, width] is, or gains, left [rows, depth] times right [depth, width].
void multiply(float* out, size_t rows, size_t width, Strided left, const float* right, size_t depth, bool adds) {
  constexpr size_t kDepthAtOnce = 64;  // so that both sides stay in the L1 cache
  for (size_t start = 0; start < depth; start += kDepthAtOnce) {
    const size_t count = depth - start < kDepthAtOnce ? depth - start : kDepthAtOnce;
    for (size_t row = 0, step; row < rows; row += step) {
      const Strided own{left.values + row * left.row_stride + start * left.depth_stride, left.row_stride, left.depth_stride};
      step = rows - row >= 6 ? 6 : rows - row >= 4 ? 4 : 1;
      for (size_t column = 0; column < width; column += 2 * kLanes) {
        float* part = out + row * width + column;
        const float* factors = right + start * width + column;
        if (step == 6) add_rows<6>(part, width, own, factors, count, adds || start);
        if (step == 4) add_rows<4>(part, width, own, factors, count, adds || start);
        if (step == 1) add_rows<1>(part, width, own, factors, count, adds || start);
      }
    }
  }
}

// For x <= 0, to seven digits. What would be under 2^-40 is zero, which keeps products from being subnormal.
PTQ_INLINE Floats two_to_the(Floats x) {
  const Floats floor(-40.0f), magic(12582912.0f + 127);
  x = larger(floor, x);
  const Floats shifted = x + magic, fraction = x - (shifted - magic);
  constexpr float kTerms[] = {9.67603192e-3f, 5.55035711e-2f, 2.40221075e-1f, 6.93147188e-1f, 1.00000008f};
  Floats power(1.33908634e-3f);
  PTQ_UNROLLED for (size_t i = 0; i < 5; ++i) power = multiply_add(power, fraction, Floats(kTerms[i]));
  return zero_where_zero(x - floor, power * from_bits(to_bits(shifted) << 23));
}

// One head's part of a job, and one block of its queries.
struct Block {
  const products::Attention& job;
  size_t head, first, count, seen;  // `count` queries from `first` on, which see `seen` keys

  size_t query_offset(size_t query) const { return (head * job.queries + first + query) * job.width; }
  size_t key_offset() const { return head / job.group * job.keys * job.width; }

  // The block's rows of `all`, as [width, kQueries], with zeros past its last.
  void turn(const float* all, float factor, float* turned) const {
    if (count < kQueries) memset(turned, 0, job.width * kQueries * sizeof(float));
    for (size_t query = 0; query < count; ++query) {
      const float* row = all + query_offset(query);
      for (size_t at = 0; at < job.width; ++at) turned[at * kQueries + query] = row[at] * factor;
    }
  }

  void turn_back(const float* turned, size_t query, float factor, float* all) const {
    float* row = all + query_offset(query);
    for (size_t at = 0; at < job.width; ++at) row[at] = turned[at * kQueries + query] * factor;
  }

  // The scores in units of log 2, as [seen, kQueries].
  void score(float* turned, float* scores) const {
    turn(job.query_values, job.scale * kLog2E, turned);
    multiply(scores, seen, kQueries, {job.key_values + key_offset(), job.width, 1}, turned, job.width, false);
    for (size_t key = first + 1; job.is_causal && key < seen; ++key) {
      for (size_t query = 0; first + query < key; ++query) scores[key * kQueries + query] = -INFINITY;
    }
  }
};

template <class Run>
void for_each_block(const products::Attention& job, size_t head, Run run) {
  for (size_t first = 0; first < job.queries; first += kQueries) {
    const size_t count = job.queries - first < kQueries ? job.queries - first : kQueries;
    run(Block{job, head, first, count, job.is_causal ? first + count : job.keys});
  }
}

void attend(const products::Attention& job, size_t head, float* scratch) {
  float *turned = scratch, *scores = scratch + job.width * kQueries;
  for_each_block(job, head, [&](const Block& block) {
    float peaks[kQueries], sums[kQueries];
    block.score(turned, scores);
    for (size_t lane = 0; lane < kQueries; lane += kLanes) {
      Floats peak = load(scores + lane), sum(0.0f);
      for (size_t key = 1; key < block.seen; ++key) peak = larger(peak, load(scores + key * kQueries + lane));
      for (float* at = scores + lane; at < scores + block.seen * kQueries; at += kQueries) {
        const Floats weight = two_to_the(load(at) - peak);
        store(at, weight);
        sum = sum + weight;
      }
      store(peaks + lane, peak);
      store(sums + lane, sum);
    }
    multiply(turned, job.width, kQueries, {job.values + block.key_offset(), 1, job.width}, scores, block.seen, false);
    for (size_t query = 0; query < block.count; ++query) {
      block.turn_back(turned, query, 1 / sums[query], job.outputs);
      float* softmax = job.softmax + 2 * (head * job.queries + block.first + query);
      softmax[0] = peaks[query];
      softmax[1] = 1 / sums[query];
    }
  });
}

void attend_back(const products::Attention& job, const products::AttentionGradients& of, size_t head, float* scratch) {
  float *turned = scratch, *weights = scratch + job.width * kQueries, *slopes = weights + job.keys * kQueries;
  float *of_keys = of.keys + head * job.keys * job.width, *of_values = of.values + head * job.keys * job.width;
  for_each_block(job, head, [&](const Block& block) {
    float peaks[kQueries] = {}, shares[kQueries] = {};
    for (size_t query = 0; query < block.count; ++query) {
      const float* softmax = job.softmax + 2 * (head * job.queries + block.first + query);
      peaks[query] = softmax[0];
      shares[query] = softmax[1];
    }
    block.score(turned, weights);
    block.turn(of.outputs, job.scale, turned);
    multiply(slopes, block.seen, kQueries, {job.values + block.key_offset(), job.width, 1}, turned, job.width, false);
    for (size_t lane = 0; lane < kQueries; lane += kLanes) {
      const Floats peak = load(peaks + lane), share = load(shares + lane);
      Floats mean(0.0f);
      for (size_t at = lane; at < block.seen * kQueries; at += kQueries) {
        const Floats weight = two_to_the(load(weights + at) - peak) * share;
        store(weights + at, weight);
        mean = multiply_add(weight, load(slopes + at), mean);
      }
      for (size_t at = lane; at < block.seen * kQueries; at += kQueries) {
        store(slopes + at, load(weights + at) * (load(slopes + at) - mean));
      }
    }
    const size_t own = block.query_offset(0);
    multiply(of_values, block.seen, job.width, {weights, kQueries, 1}, of.outputs + own, block.count, true);
    multiply(of_keys, block.seen, job.width, {slopes, kQueries, 1}, job.query_values + own, block.count, true);
    multiply(turned, job.width, kQueries, {job.key_values + block.key_offset(), 1, job.width}, slopes, block.seen, false);
    for (size_t query = 0; query < block.count; ++query) block.turn_back(turned, query, 1, of.queries);
  });
}

}  // namespace
}  // namespace ptq
