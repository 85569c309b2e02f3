// The quantize-error kernel on the CPU: splits a problem into segments and shares them among threads.
#pragma once

#include "body.h"

namespace ptq {

// All but its `sums`.
Job job_for(const Problem& problem);

// Fills errors[blocks, candidates]. Safe to call from several threads at once.
void quantize_error(const Body& body, const Problem& problem, size_t threads, float* errors);

}  // namespace ptq
