// Prefetches the keys and values that a kernel reads next.
//
// Pages lie anywhere, and a kernel takes them a head at a time, so the processor cannot guess what
// comes next. Memory is fastest when it is asked for in the order of addresses and at an even pace.
// So that is how a kernel asks here, for as many bytes as it reads, whatever its own order is.
#pragma once

#include "attention/cpp/tiles.h"

namespace anynpu::attention {

class Lookahead {
  struct Span {
    const char *begin = nullptr, *end = nullptr;
  };

 public:
  // A loop keeps a copy in its registers. One that was made empty fetches nothing.
  struct Cursor {
    template <int64_t kBytes>
    void fetch() {
      if (span.begin >= span.end) [[unlikely]] {
        if (next == last) return;
        span = *next++;
      }
      for (int64_t i = 0; i < kBytes; i += kCacheLine) {
        __builtin_prefetch(span.begin + i, /*rw=*/0, /*locality=*/2);
      }
      span.begin += kBytes;
    }

    Span span;
    const Span *next = nullptr, *last = nullptr;
  };

  void clear() { spans_.clear(); }
  // All the task's heads of these keys.
  void add(const Problem& problem, const Cache& cache, const Task& task, Range keys);
  Cursor cursor() const { return {{}, spans_.data(), spans_.data() + spans_.size()}; }

 private:
  std::vector<Span> spans_;
};

}  // namespace anynpu::attention
