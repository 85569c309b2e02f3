// The CUDA body of the vector search. ptq_cli/kernel/cuda.py compiles and launches it.
//
// A block takes one group of one row. All its threads follow the same steps, and share out the codebook's entries.
#include "lanes/cuda.h"

#include "vector_rules.h"

namespace ptq {

constexpr unsigned kVectorThreads = PTQ_VECTOR_THREADS;

namespace {

struct RowOfBlock {
  const Codebook& codebook;
  size_t row;
  int* keys;  // shared

  PTQ_INLINE float read(const float* rows) const { return rows[row]; }
  PTQ_INLINE void write(float* rows, float x) const {
    if (threadIdx.x == 0) rows[row] = x;
  }

  template <int kLength>
  PTQ_INLINE void nearest(const Aim<float, kLength>& aim, int book, float* entry) const {
    int least = to_bits(0x1p127f);
    for (int at = threadIdx.x; at < codebook.entries; at += kVectorThreads) {
      const int number = book * codebook.entries + at;
      for (int j = 0; j < kLength; ++j) entry[j] = aim.aims[j] - codebook.vectors[number * kLength + j];
      least = smaller(least, numbered(aim.template cost<0, kLength>(entry), number, kEntryMask));
    }
    keys[threadIdx.x] = least;
    __syncthreads();
    for (unsigned other = 0; other < kVectorThreads; ++other) least = smaller(least, keys[other]);
    __syncthreads();
    for (int j = 0; j < kLength; ++j) entry[j] = codebook.vectors[(least & kEntryMask) * kLength + j];
  }
};

}  // namespace
}  // namespace ptq

extern "C" __global__ void __launch_bounds__(PTQ_VECTOR_THREADS) search_vectors(const ptq::VectorSearch job) {
  using namespace ptq;
  __shared__ int keys[kVectorThreads];
  const size_t group = blockIdx.x / job.rows, row = blockIdx.x % job.rows, matrix = row / (job.rows / job.matrices);
  const RowOfBlock rows{job.codebook, row, keys};
  job.codebook.length == 8 ? search_group<8, float>(job, matrix, group, rows)
                           : search_group<4, float>(job, matrix, group, rows);
}
