// See ops/quantization/dynamic.py.
#include "operators/rows.h"

namespace anynpu::operators {
namespace {

void write_rounded(int8_t* target, Floats numbers, int64_t count) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  numbers = numbers > 127 ? splat(127) : numbers < -128 ? splat(-128) : numbers;
  Integers words = Integers(numbers + kRounder);
  // Only AVX-512 narrows in one instruction. Elsewhere, GCC does better in two steps.
  Bytes bytes = kLanes == 16
                    ? __builtin_convertvector(words, Bytes)
                    : __builtin_convertvector(__builtin_convertvector(words, Halves), Bytes);
  std::memcpy(target, &bytes, count);
}

std::tuple<Tensor, Tensor> quantize_rows(const Tensor& x, const OptionalTensor& smooth,
                                         const OptionalTensor& groups, double largest) {
  Tensor out = x.new_empty(x.sizes(), at::kChar);
  Tensor scale = x.new_empty(x.sizes().slice(0, x.dim() - 1), at::kFloat);
  Tensor wide = smooth ? dense_floats(*smooth) : Tensor();
  Tensor dense_groups = groups ? groups->contiguous() : Tensor();
  const float* tables = smooth ? wide.const_data_ptr<float>() : nullptr;
  const int64_t* owners = groups ? dense_groups.const_data_ptr<int64_t>() : nullptr;
  int8_t* target = out.mutable_data_ptr<int8_t>();
  float* scales = scale.mutable_data_ptr<float>();
  int64_t width = x.size(-1);
  Rows rows(x, width);
  with_float_type(x, [&]<class T>(T*) {
    for_rows(rows.count, width, [=, source = rows.reader<T>()](int64_t row) {
      const float* table = owners ? tables + owners[row] * width : tables;
      auto smoothed = [&](int64_t i, auto count) {
        Floats numbers = read(source(row) + i, count);
        return table ? numbers * read(table + i, count) : numbers;
      };
      // As integers, magnitudes keep their order and a NaN is the largest.
      auto higher = [](Floats a, Floats b) { return Integers(b) > Integers(a) ? b : a; };
      Floats most = {};
      for_vectors(width, [&](int64_t i, auto count) {
        most = higher(most, Floats(Bits(smoothed(i, count)) & 0x7fffffff));
      });
      float found = scales[row] = fold(most, higher)[0] / float(largest);
      float divisor = found == 0 ? 1 : found;
      for_vectors(width, [&](int64_t i, auto count) {
        write_rounded(target + row * width + i, smoothed(i, count) / divisor, count);
      });
    });
  });
  return {out, scale};
}

}  // namespace

TORCH_LIBRARY_IMPL(anynpu, CPU, library) {
  library.impl("quantize_rows", &quantize_rows);
}

}  // namespace anynpu::operators
