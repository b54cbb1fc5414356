#include "attention/cpp/lookahead.h"

namespace anynpu::attention {

void Lookahead::add(const Problem& problem, const Cache& cache, const Task& task, Range keys) {
  if (cache.offsets.empty()) return;
  const View& view = cache.view;
  auto add_page = [&](const char* start, int64_t count) {
    struct Axis {
      int64_t stride, size;
    };
    std::array<Axis, 3> axes{{{view.strides[3], view.sizes[3]},
                              {view.strides[2], task.heads.size()},
                              {view.strides[1], count}}};
    std::ranges::sort(axes, {}, &Axis::stride);
    int64_t bytes = view.sizes[4] * view.strides[4];
    // An axis that leaves no gaps only lengthens the spans.
    for (Axis& axis : axes) {
      if (axis.stride <= bytes) bytes += (std::exchange(axis.size, 1) - 1) * axis.stride;
    }
    for (int64_t i = 0; i < axes[2].size; ++i) {
      for (int64_t j = 0; j < axes[1].size; ++j) {
        for (int64_t k = 0; k < axes[0].size; ++k) {
          const char* begin = start + i * axes[2].stride + j * axes[1].stride + k * axes[0].stride;
          spans_.push_back({begin, begin + bytes});
        }
      }
    }
  };
  for_each_page(problem, cache, *task.sequence, task.heads.begin, keys, add_page);
}

}  // namespace anynpu::attention
