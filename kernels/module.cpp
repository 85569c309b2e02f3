// The Python binding, ptq_cli.kernel._native. The kernels' caller, ptq_cli.kernel.cpu, has checked the shapes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "quantize_error.h"
#include "rows.h"
#include "sweep.h"
#include "team.h"
#include "term_rows.h"
#include "vector_job.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

using Input = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Inputs = nb::ndarray<const float, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
template <class Number>
using Matrix = nb::ndarray<Number, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Output = Matrix<float>;
using Terms = nb::ndarray<float, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using Weights = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;  // float32, or the bits of bfloat16

nb::list bodies() {
  nb::list names;
  for (const ptq::Body* body : ptq::usable_bodies()) names.append(body->name);
  return names;
}

void quantize_error(const std::string& body, const Input& values, const Input& scales,
                    const Input& zero_points, const Input& importance, const Output& errors, float lowest,
                    float highest, int mantissa_bits, int min_exponent, double norm, double unit,
                    size_t threads) {
  ptq::Problem problem{};
  problem.values = values.data();
  problem.scales = scales.data();
  problem.blocks = values.shape(0);
  problem.width = values.shape(1);
  problem.candidates = scales.shape(1);
  if (zero_points.is_valid()) problem.zero_points = zero_points.data();
  if (importance.is_valid()) {
    problem.importance = importance.data();
    problem.importance_rows = importance.shape(0);
  }
  problem.element = {lowest, highest, mantissa_bits, min_exponent};
  problem.norm = norm;
  problem.unit = unit;

  nb::gil_scoped_release unlocked;
  ptq::quantize_error(ptq::find_body(body), problem, threads, errors.data());
}

void sweep(const std::string& body, const Input& values, const Input& anchors, const Input& scales,
           const Input& zero_points, const Inputs& feedback, const Output& levels, const Output& errors,
           const Output& misses, float lowest, float highest, int mantissa_bits, int min_exponent, size_t threads) {
  if (values.shape(0) > ptq::kMostSweepColumns) throw std::invalid_argument("The panel is too wide.");
  const ptq::Sweep job{values.data(),   anchors.data(),
                       scales.data(),   zero_points.is_valid() ? zero_points.data() : nullptr,
                       feedback.data(), levels.data(),
                       errors.data(),   misses.data(),
                       values.shape(0), values.shape(1),
                       feedback.shape(0), {lowest, highest, mantissa_bits, min_exponent}};
  nb::gil_scoped_release unlocked;
  ptq::sweep(ptq::find_body(body), job, threads);
}

void search_vectors(const std::string& body, const Inputs& values, const Inputs& scales,
                    const nb::ndarray<const float, nb::ndim<4>, nb::c_contig, nb::device::cpu>& couplings,
                    const nb::ndarray<float, nb::ndim<3>, nb::c_contig, nb::device::cpu>& levels, const Output& chosen,
                    const Output& costs, const Input& vectors, const Input& tails, const Matrix<const int>& links,
                    int books, int entries, int length, int tail_count, int signs, size_t threads) {
  constexpr size_t kRowsPerTask = 16;
  const ptq::Codebook codebook{vectors.data(), tails.data(), links.data(), books, entries, length, tail_count, signs};
  const ptq::VectorSearch job{values.data(),   scales.data(),   couplings.data(),   levels.data(),
                              chosen.data(),   costs.data(),    values.shape(0),    values.shape(1),
                              scales.shape(1), values.shape(2), couplings.shape(0), codebook};
  nb::gil_scoped_release unlocked;
  const auto search = ptq::find_body(body).search_vectors;
  ptq::share_among_team(job.groups * job.rows, kRowsPerTask, threads,
                        [&](size_t first, size_t last) { search(job, first, last); });
}

ptq::StoredRows stored_rows(const Weights& values) {
  return {values.data(), values.itemsize() == 2, values.shape(0), values.shape(1)};
}

ptq::RowArrays row_arrays(const Weights& values, const Input& importance, const Matrix<uint8_t>& codes,
                          const Matrix<double>& sums) {
  return {stored_rows(values), importance.is_valid() ? importance.data() : nullptr, codes.data(), sums.data()};
}

bool quantize_rows(const std::string& body, const Weights& values, const Input& importance, const Output& scales,
                   const Matrix<uint8_t>& codes, const Matrix<double>& sums, float lowest, float highest,
                   int code_offset, bool is_signed, int dropped_bits, float smallest_scale, float least_start,
                   float most_start, std::vector<std::vector<float>> rounds, double norm, size_t threads) {
  const ptq::RowRules rules{{{lowest, highest, 0, 0}, values.shape(1) / scales.shape(1), code_offset},
                            is_signed, dropped_bits, smallest_scale, least_start, most_start};
  const ptq::Rows job{row_arrays(values, importance, codes, sums), rules, std::move(rounds), norm, scales.data()};
  nb::gil_scoped_release unlocked;
  return ptq::quantize_rows(ptq::find_body(body), job, threads);
}

bool quantize_term_rows(const std::string& body, const Weights& values, const Input& importance, const Terms& terms,
                        const Matrix<uint8_t>& codes, const Matrix<double>& sums, float lowest, float highest,
                        int code_offset, float most_multiplier, float least_peak, float most_peak,
                        std::vector<float> stretches, std::vector<float> shifts, std::vector<double> factors,
                        std::vector<float> nudges, double norm, size_t threads) {
  const size_t groups = terms.shape(3) - 1, width = values.shape(1) / terms.shape(1) / groups;
  const ptq::TermRules rules{{{lowest, highest, 0, 0}, width, code_offset}, groups, terms.shape(2) == 2, most_multiplier};
  const ptq::TermRows job{row_arrays(values, importance, codes, sums), rules, {stretches, shifts, factors},
                          nudges, norm, least_peak, most_peak, terms.data()};
  nb::gil_scoped_release unlocked;
  return ptq::quantize_term_rows(ptq::find_body(body), job, threads);
}

// `squares` are [2, columns]: the sums, and the largest.
void add_column_squares(const Weights& values, const Output& squares) {
  nb::gil_scoped_release unlocked;
  ptq::add_column_squares(*ptq::usable_bodies()[0], stored_rows(values), squares.data(), squares.data() + values.shape(1));
}

// NumPy's bincount would first widen every value to 64 bits, which makes it four times as slow.
void count_high_halves(const nb::ndarray<const uint32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>& words,
                       const nb::ndarray<int64_t, nb::shape<65536>, nb::c_contig, nb::device::cpu>& counts) {
  const uint32_t* word = words.data();
  int64_t* count = counts.data();
  nb::gil_scoped_release unlocked;
  for (const uint32_t* end = word + words.shape(0); word != end; ++word) ++count[*word >> 16];
}

double probe(const std::string& body, ptq::Probe kind, size_t rounds) {
  nb::gil_scoped_release unlocked;
  return ptq::find_body(body).probe(kind, rounds);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::enum_<ptq::Probe>(module, "Probe")
      .value("MULTIPLY_ADD", ptq::Probe::kMultiplyAdd)
      .value("MIXED", ptq::Probe::kMixed)
      .value("SQUARE_ROOT", ptq::Probe::kSquareRoot);

  module.def("bodies", &bodies);
  module.def("quantize_error", &quantize_error, "body"_a, "values"_a, "scales"_a, "zero_points"_a.none(),
             "importance"_a.none(), "errors"_a.noconvert(), "lowest"_a, "highest"_a, "mantissa_bits"_a,
             "min_exponent"_a, "norm"_a, "unit"_a, "threads"_a);
  module.def("sweep", &sweep, "body"_a, "values"_a, "anchors"_a, "scales"_a, "zero_points"_a.none(), "feedback"_a,
             "levels"_a.noconvert(), "errors"_a.noconvert(), "misses"_a.noconvert(), "lowest"_a, "highest"_a,
             "mantissa_bits"_a, "min_exponent"_a, "threads"_a);
  module.def("search_vectors", &search_vectors);
  module.def("quantize_rows", &quantize_rows, "body"_a, "values"_a, "importance"_a.none(), "scales"_a.noconvert(),
             "codes"_a.noconvert(), "sums"_a.noconvert(), "lowest"_a, "highest"_a, "code_offset"_a, "is_signed"_a,
             "dropped_bits"_a, "smallest_scale"_a, "least_start"_a, "most_start"_a, "rounds"_a, "norm"_a, "threads"_a);
  module.def("quantize_term_rows", &quantize_term_rows, "body"_a, "values"_a, "importance"_a.none(),
             "terms"_a.noconvert(), "codes"_a.noconvert(), "sums"_a.noconvert(), "lowest"_a, "highest"_a,
             "code_offset"_a, "most_multiplier"_a, "least_peak"_a, "most_peak"_a, "stretches"_a, "shifts"_a,
             "factors"_a, "nudges"_a, "norm"_a, "threads"_a);
  module.def("add_column_squares", &add_column_squares, "values"_a, "squares"_a.noconvert());
  module.def("count_high_halves", &count_high_halves, "words"_a, "counts"_a.noconvert());
  module.def("probe", &probe, "body"_a, "kind"_a, "rounds"_a);
}
