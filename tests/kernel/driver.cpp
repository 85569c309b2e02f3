// Serves one kernel body, named by PTQ_BODY, over stdin and stdout. This lets the tests run a body that the
// extension on this machine does not hold. conftest.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "quantize_error.h"

namespace {

struct Header {
  size_t blocks, width, candidates, has_zero_points, importance_rows;
  ptq::Element element;
  double norm, unit;
};

std::vector<float> read_floats(size_t count) {
  std::vector<float> floats(count);
  if (count && std::fread(floats.data(), sizeof(float), count, stdin) != count) std::exit(1);
  return floats;
}

}  // namespace

int main() {
  for (Header h; std::fread(&h, sizeof h, 1, stdin) == 1;) {
    const auto values = read_floats(h.blocks * h.width);
    const auto scales = read_floats(h.blocks * h.candidates);
    const auto zero_points = read_floats(h.has_zero_points ? scales.size() : 0);
    const auto importance = read_floats(h.importance_rows * h.width);
    const ptq::Problem problem{values.data(),
                               scales.data(),
                               h.has_zero_points ? zero_points.data() : nullptr,
                               h.importance_rows ? importance.data() : nullptr,
                               h.blocks, h.width, h.candidates, h.importance_rows, h.element, h.norm, h.unit};
    std::vector<float> errors(scales.size());
    ptq::quantize_error(ptq::PTQ_BODY, problem, 1, errors.data());
    if (!errors.empty()) std::fwrite(errors.data(), sizeof(float), errors.size(), stdout);
    std::fflush(stdout);
  }
}
