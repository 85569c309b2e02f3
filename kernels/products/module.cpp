// The Python binding, ptq_cli.kernel._products. Its caller, ptq_cli.kernel.products, has checked shapes and processor.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include "body.h"
#include "job.h"
#include "team.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace ptq::products;

namespace {

using Codes = nb::ndarray<nb::c_contig, nb::device::cpu>;
using Heads = nb::ndarray<float, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using Vector = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Cached = nb::ndarray<nb::ro, nb::ndim<3>, nb::device::cpu>;
using Matrices = nb::ndarray<float, nb::ndim<3>, nb::device::cpu>;

struct alignas(64) Row {
  float values[kQueries];
};

const Body& body_named([[maybe_unused]] const std::string& name) {
#ifdef PTQ_X86_64
  if (name == "avx2") return kAvx2Body;
  if (name == "avx512_vnni") return kVnniBody;
#endif
  return kPortableBody;
}

Packed packed_in(const Codes& codes, const Vector& scales) {
  const bool is_mixed = codes.shape(codes.ndim() - 1) == 4;
  return {codes.data(), scales.data(), codes.shape(1), codes.ndim() == 4, codes.itemsize() == 1, is_mixed};
}

void pack(const std::string& name, const nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>& lines,
          const Vector& factors, const Codes& codes, const Vector& scales, size_t threads) {
  const Source source{lines.data(),
                      lines.itemsize() == 2,
                      lines.shape(0),
                      lines.shape(1),
                      static_cast<size_t>(lines.stride(0)),
                      static_cast<size_t>(lines.stride(1)),
                      factors.is_valid() ? factors.data() : nullptr};
  const Packed packed = packed_in(codes, scales);
  const Body& body = body_named(name);
  constexpr size_t kLeast = 4 * kPanel;
  const size_t count = scales.shape(0), share = std::clamp<size_t>(count / (2 * threads * kLeast), 1, 4) * kLeast;
  nb::gil_scoped_release unlocked;
  ptq::share_among_team(count, share, threads, [&](size_t first, size_t last) { body.pack(source, packed, first, last); });
}

void multiply(const std::string& name, const Codes& left, const Vector& left_scales, const Codes& right,
              const Vector& right_scales, const nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>& out,
              size_t first_row, size_t first_column, bool is_lower, size_t threads) {
  const Product job{packed_in(left, left_scales), packed_in(right, right_scales), first_row, out.shape(0),
                    first_column,                 out.shape(1),                   out.data(), out.itemsize(),
                    is_lower};
  const Body& body = body_named(name);
  const size_t down = (job.rows + kTileRows - 1) / kTileRows, across = (job.columns + kTileColumns - 1) / kTileColumns;
  nb::gil_scoped_release unlocked;
  // Down the columns, so that the right side, which may be a whole head, is read from memory once.
  ptq::share_among_team(down * across, 1, threads, [&](size_t tile, size_t) {
    body.multiply_tile(job, tile % down * kTileRows, tile / down * kTileColumns);
  });
}

Attention attention_of(const Heads& queries, const Heads& keys, const Heads& values, const Heads& softmax, float scale,
                       bool is_causal) {
  return {queries.data(),   keys.data(),   values.data(),    nullptr, softmax.data(), queries.shape(1) / keys.shape(1),
          queries.shape(2), keys.shape(2), queries.shape(3), scale,   is_causal};
}

template <class Run>
void for_each_head(const Attention& job, const Heads& queries, size_t threads, Run run) {
  nb::gil_scoped_release unlocked;
  ptq::share_among_team(queries.shape(0) * queries.shape(1), 1, threads, [&](size_t head, size_t) {
    std::vector<Row> scratch(job.width + 2 * job.keys);
    run(head, scratch.data()->values);
  });
}

void attend(const std::string& name, const Heads& queries, const Heads& keys, const Heads& values, const Heads& softmax,
            const Heads& outputs, float scale, bool is_causal, size_t threads) {
  Attention job = attention_of(queries, keys, values, softmax, scale, is_causal);
  job.outputs = outputs.data();
  const Body& body = body_named(name);
  for_each_head(job, queries, threads, [&](size_t head, float* scratch) { body.attend(job, head, scratch); });
}

void attend_back(const std::string& name, const Heads& queries, const Heads& keys, const Heads& values,
                 const Heads& softmax, const Heads& of_outputs, const Heads& of_queries, const Heads& of_keys,
                 const Heads& of_values, float scale, bool is_causal, size_t threads) {
  const Attention job = attention_of(queries, keys, values, softmax, scale, is_causal);
  const AttentionGradients of{of_outputs.data(), of_queries.data(), of_keys.data(), of_values.data()};
  const Body& body = body_named(name);
  for_each_head(job, queries, threads, [&](size_t head, float* scratch) { body.attend_back(job, of, head, scratch); });
}

void decode(const std::string& name, const Heads& queries, const Cached& keys, const Cached& values, const Heads& outputs,
            float scale, size_t threads) {
  const Decoding job{queries.data(),   keys.data(),   values.data(), outputs.data(),
                     queries.shape(2), keys.shape(1), keys.shape(2), static_cast<size_t>(keys.stride(0)),
                     scale,            keys.itemsize() == 2};
  const Body& body = body_named(name);
  nb::gil_scoped_release unlocked;
  ptq::share_among_team(keys.shape(0), 4, threads, [&](size_t first, size_t last) {
    std::vector<Row> scratch(job.width + job.group * (job.keys / kQueries + 1));
    for (size_t head = first; head < last; ++head) body.decode(job, head, scratch.data()->values);
  });
}

Matrix matrix_in(const Matrices& all, size_t number) {
  return {all.data() + number * all.stride(0), all.shape(1), all.shape(2), static_cast<size_t>(all.stride(1)),
          static_cast<size_t>(all.stride(2))};
}

void multiply_floats(const std::string& name, const Matrices& left, const Matrices& right, const Matrices& out, size_t threads) {
  const Body& body = body_named(name);
  const size_t down = (out.shape(1) + kFloatRows - 1) / kFloatRows, across = (out.shape(2) + kFloatColumns - 1) / kFloatColumns;
  nb::gil_scoped_release unlocked;
  ptq::share_among_team(out.shape(0) * down * across, 1, threads, [&](size_t tile, size_t) {
    const size_t number = tile / (down * across), row = tile / across % down * kFloatRows;
    body.multiply_floats(matrix_in(left, number), matrix_in(right, number), matrix_in(out, number), row, tile % across * kFloatColumns);
  });
}

void substitute(const std::string& name, const Matrices& triangle, bool is_upper, const Matrices& values, size_t threads) {
  static_assert(kFloatColumns == kQueries);
  const Body& body = body_named(name);
  nb::gil_scoped_release unlocked;
  ptq::share_among_team(values.shape(2), kFloatColumns, threads, [&](size_t column, size_t) {
    std::vector<Row> scratch(values.shape(1));
    body.substitute(matrix_in(triangle, 0), is_upper, matrix_in(values, 0), column, scratch.data()->values);
  });
}

}  // namespace

NB_MODULE(_products, module) {
  module.attr("PANEL") = kPanel;
  module.attr("MIXED") = kMixed;
  module.attr("QUERIES") = kQueries;
  module.def("attend", &attend);
  module.def("attend_back", &attend_back);
  module.def("decode", &decode);
  module.def("multiply_floats", &multiply_floats);
  module.def("substitute", &substitute);
  module.def("pack", &pack, "body"_a, "lines"_a.noconvert(), "factors"_a.none(), "codes"_a.noconvert(),
             "scales"_a.noconvert(), "threads"_a);
  module.def("multiply", &multiply, "body"_a, "left"_a, "left_scales"_a, "right"_a, "right_scales"_a,
             "out"_a.noconvert(), "first_row"_a, "first_column"_a, "is_lower"_a, "threads"_a);
}
