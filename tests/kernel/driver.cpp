// Serves one kernel body, named by PTQ_BODY, over stdin and stdout. This lets the tests run a body that the
// extension on this machine does not hold. conftest.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "quantize_error.h"
#include "sweep.h"

namespace {

// For a sweep, `blocks` counts the columns, `width` and `candidates` the rows, and `importance_rows` the matrices.
struct Header {
  size_t is_sweep, blocks, width, candidates, has_zero_points, importance_rows;
  ptq::Element element;
  double norm, unit;
};

std::vector<float> read_floats(size_t count) {
  std::vector<float> floats(count);
  if (count && std::fread(floats.data(), sizeof(float), count, stdin) != count) std::exit(1);
  return floats;
}

std::vector<float> answer(const Header& h) {
  const auto values = read_floats(h.blocks * h.width);
  const auto scales = read_floats(h.blocks * h.candidates);
  const auto offsets = read_floats(h.has_zero_points ? scales.size() : 0);
  const float* zero_points = h.has_zero_points ? offsets.data() : nullptr;
  std::vector<float> reply(scales.size() * (h.is_sweep ? 3 : 1));
  if (h.is_sweep) {
    const auto anchors = read_floats(values.size()), feedback = read_floats(h.importance_rows * h.blocks * h.blocks);
    const ptq::Sweep job{values.data(), anchors.data(), scales.data(), zero_points, feedback.data(),
                         reply.data(), reply.data() + values.size(), reply.data() + 2 * values.size(),
                         h.blocks, h.width, h.importance_rows, h.element};
    ptq::sweep(ptq::PTQ_BODY, job, 1);
  } else {
    const auto importance = read_floats(h.importance_rows * h.width);
    const ptq::Problem problem{values.data(), scales.data(), zero_points,
                               h.importance_rows ? importance.data() : nullptr,
                               h.blocks, h.width, h.candidates, h.importance_rows, h.element, h.norm, h.unit};
    ptq::quantize_error(ptq::PTQ_BODY, problem, 1, reply.data());
  }
  return reply;
}

}  // namespace

int main() {
  for (Header header; std::fread(&header, sizeof header, 1, stdin) == 1;) {
    const auto reply = answer(header);
    if (!reply.empty()) std::fwrite(reply.data(), sizeof(float), reply.size(), stdout);
    std::fflush(stdout);
  }
}
