// out = x @ weights.T + bias for a few rows of x, at the speed at which the weights can be read.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <vector>

#include "core/vectors.h"

namespace anynpu::projection {
namespace {

using at::Tensor;

constexpr int kColumns = 4;  // rows of the weights, and so columns of the result, at a time
constexpr int kMostRows = kRegisters / 8;
constexpr int64_t kBytesWorthAThread = 1 << 16;

// How `kStep` elements of the weights meet those of x. Each side unpacks them to `kParts` vectors.
template <class T>
struct Product {
  static constexpr int kStep = kLanes, kParts = 1;
  static Floats unpack(const T* source, int) { return load(source); }
  static Floats add(Floats sum, Floats weights, Floats x) { return sum + weights * x; }
};

template <>
struct Product<c10::BFloat16> {
#ifdef __AVX512BF16__
  // A lane holds two elements, which doubles the work of an instruction. Sums are still float32.
  static constexpr int kStep = 2 * kLanes, kParts = 1;
  static Floats unpack(const c10::BFloat16* source, int) { return unaligned<Floats>(source); }
  static Floats add(Floats sum, Floats weights, Floats x) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(x));
  }
#else
  // The even elements and then the odd, since a sum takes any order and these need no shuffle.
  static constexpr int kStep = 2 * kLanes, kParts = 2;
  static Floats unpack(const c10::BFloat16* source, int part) {
    Bits pairs = unaligned<Bits>(source);
    return Floats(part ? pairs & 0xffff0000 : pairs << 16);
  }
  static Floats add(Floats sum, Floats weights, Floats x) { return sum + weights * x; }
#endif
};

template <class T>
struct Projection {
  static constexpr int kStep = Product<T>::kStep, kParts = Product<T>::kParts;

  // The last step of a row, padded with zeros.
  static Floats unpack_end(const T* row, int64_t length, int part) {
    T rest[kStep] = {};
    std::copy(row + length / kStep * kStep, row + length, rest);
    return Product<T>::unpack(rest, part);
  }

  const Floats* x;  // unpacked: a vector of each row in turn
  const T *weights, *bias;
  T* out;
  int64_t rows, columns, length, weight_stride, out_stride;

  // A tile's columns lie this far apart, so a thread reads a few long streams of weights. The
  // processor's prefetcher follows those best.
  int64_t tiles() const { return ceil_div(columns, kColumns); }

  // Columns past the end repeat the last.
  template <int kRows>
  void tile(int64_t row, int64_t column) const {
    // Several passes over these weights share the fetching of the next, so memory is never idle.
    int64_t passes = ceil_div(rows, kMostRows), pass = row / kMostRows;
    const T *from[kColumns], *next[kColumns];
    for (int c = 0; c < kColumns; ++c) {
      from[c] = weights + std::min(column + c * tiles(), columns - 1) * weight_stride;
      next[c] = from[c] + (passes > 1 && c * passes / kColumns == pass ? weight_stride : 0);
    }
    Floats partial[kRows][kColumns] = {};
    auto add = [&](int64_t step, auto unpack_weights) {
#pragma GCC unroll 2
      for (int part = 0; part < kParts; ++part) {
        const Floats* inputs = x + (step * kParts + part) * rows + row;
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) {
          Floats weight = unpack_weights(c, part);
#pragma GCC unroll 4
          for (int r = 0; r < kRows; ++r)
            partial[r][c] = Product<T>::add(partial[r][c], weight, inputs[r]);
        }
      }
    };
    int64_t whole = length / kStep;
    for (int64_t step = 0; step < whole; ++step) {
      add(step, [&](int c, int part) {
        if (!part) __builtin_prefetch(next[c] + step * kStep, /*write=*/0, /*locality=*/2);
        return Product<T>::unpack(from[c] + step * kStep, part);
      });
    }
    if (length % kStep)
      add(whole, [&](int c, int part) { return unpack_end(from[c], length, part); });
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      Quad totals = sums(partial[r]);
      for (int64_t c = 0, at = column; c < kColumns && at < columns; ++c, at += tiles())
        out[(row + r) * out_stride + at] = totals[c] + (bias ? float(bias[at]) : 0);
    }
  }

  template <int kRows = kMostRows>
  void all_rows(int64_t row, int64_t column) const {
    for (; row + kRows <= rows; row += kRows) tile<kRows>(row, column);
    if constexpr (kRows > 1) all_rows<kRows - 1>(row, column);
  }
};

// A replay calls it by its address. `bias` may be null.
template <class T>
void project_as(T* out, const T* x, const T* weights, const T* bias, int64_t rows, int64_t columns,
                int64_t length, int64_t out_stride, int64_t x_stride, int64_t weight_stride) {
  constexpr int kStep = Product<T>::kStep, kParts = Product<T>::kParts;
  std::vector<Floats> unpacked(rows * ceil_div(length, kStep) * kParts);
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = x + row * x_stride;
    for (int64_t k = 0; k < length; k += kStep) {
      for (int part = 0; part < kParts; ++part) {
        unpacked[(k / kStep * kParts + part) * rows + row] =
            k + kStep <= length ? Product<T>::unpack(source + k, part)
                                : Projection<T>::unpack_end(source, length, part);
      }
    }
  }
  // A thread takes neighbouring columns, so that threads share few cache lines of the result.
  int64_t grain = ceil_div(kBytesWorthAThread, length * sizeof(T));
  at::parallel_for(0, columns, grain, [=, x = unpacked.data()](int64_t begin, int64_t end) {
    Projection<T> own{.x = x,
                      .weights = weights + begin * weight_stride,
                      .bias = bias ? bias + begin : nullptr,
                      .out = out + begin,
                      .rows = rows,
                      .columns = end - begin,
                      .length = length,
                      .weight_stride = weight_stride,
                      .out_stride = out_stride};
    for (int64_t tile = 0; tile < own.tiles(); ++tile) own.all_rows(0, tile);
  });
}

auto with_type(at::ScalarType type, auto function) {
  if (type == at::kBFloat16) return function(c10::BFloat16());
  if (type == at::kHalf) return function(c10::Half());
  TORCH_CHECK(type == at::kFloat, "project does not take ", type);
  return function(float());
}

int64_t address_of_project(at::ScalarType type) {
  return with_type(type, []<class T>(T) { return reinterpret_cast<int64_t>(&project_as<T>); });
}

void project(const Tensor& out, const Tensor& x, const Tensor& weights,
             const std::optional<Tensor>& bias) {
  for (const Tensor* matrix : {&out, &x, &weights}) {
    TORCH_CHECK(matrix->dim() == 2 && matrix->stride(1) == 1 && matrix->numel(),
                "project takes matrices with contiguous rows");
  }
  TORCH_CHECK(x.size(1) == weights.size(1) && out.size(0) == x.size(0) &&
                  out.size(1) == weights.size(0) &&
                  (!bias || (bias->is_contiguous() && bias->numel() == out.size(1))),
              "project: the shapes do not match");
  with_type(out.scalar_type(), [&]<class T>(T) {
    project_as(out.mutable_data_ptr<T>(), x.const_data_ptr<T>(), weights.const_data_ptr<T>(),
               bias ? bias->const_data_ptr<T>() : nullptr, x.size(0), weights.size(0), x.size(1),
               out.stride(0), x.stride(0), weights.stride(0));
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anynpu, library) {
  library.def("project(Tensor(a!) out, Tensor x, Tensor weights, Tensor? bias) -> ()");
  library.impl("project", torch::dispatch(c10::DispatchKey::CPU, TORCH_FN(project)));
  library.def("address_of_project(ScalarType type) -> int", address_of_project);
}

}  // namespace anynpu::projection
