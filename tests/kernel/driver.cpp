// Serves one kernel body, named by PTQ_BODY, over stdin and stdout. This lets the tests run a body that the
// extension on this machine does not hold. conftest.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "quantize_error.h"
#include "sweep.h"
#include "vector_job.h"

namespace {

// For a sweep, `blocks` counts the columns, `width` and `candidates` the rows, and `importance_rows` the matrices.
// A search of vectors is kernel 2, and its sizes follow the header.
struct Header {
  size_t kernel, blocks, width, candidates, has_zero_points, importance_rows;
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
  std::vector<float> reply(scales.size() * (h.kernel ? 3 : 1));
  if (h.kernel) {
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

std::vector<float> vectors_found() {
  const auto sizes = read_floats(10);
  const auto n = [&](int index) { return static_cast<size_t>(sizes[index]); };
  const auto i = [&](int index) { return static_cast<int>(sizes[index]); };
  const size_t groups = n(0), width = n(1), candidates = n(2), rows = n(3), matrices = n(4), count = n(5) * n(6);
  const auto values = read_floats(groups * width * rows), scales = read_floats(groups * candidates * rows);
  const auto couplings = read_floats(matrices * groups * width * width), vectors = read_floats(count * n(7));
  const auto tails = read_floats(n(8) * n(7) / 2), given_links = read_floats(2 * count);
  const std::vector<int> links(given_links.begin(), given_links.end());
  std::vector<float> reply(groups * (width + 2) * rows);
  float* chosen = reply.data() + values.size();
  const ptq::VectorSearch job{values.data(), scales.data(), couplings.data(), reply.data(), chosen, chosen + groups * rows,
                              groups, width, candidates, rows, matrices,
                              {vectors.data(), tails.data(), links.data(), i(5), i(6), i(7), i(8), i(9)}};
  ptq::PTQ_BODY.search_vectors(job, 0, groups * rows);
  return reply;
}

}  // namespace

int main() {
  for (Header header; std::fread(&header, sizeof header, 1, stdin) == 1;) {
    const auto reply = header.kernel == 2 ? vectors_found() : answer(header);
    if (!reply.empty()) std::fwrite(reply.data(), sizeof(float), reply.size(), stdout);
    std::fflush(stdout);
  }
}
