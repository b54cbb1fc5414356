// Finds runs of keys in a cache, paged or not.
#pragma once

#include "attention/cpp/problem.h"

namespace anynpu::attention {

constexpr int64_t kMostTileKeys = 128;
constexpr int64_t kCacheLine = 64;

// Memory that a thread keeps from call to call.
class Scratch {
 public:
  Floats* take(int64_t vectors) {
    if (std::ssize(memory_) < vectors) memory_.resize(vectors);
    return memory_.data();
  }

 private:
  std::vector<Floats> memory_;
};

template <class Kernel>
void run_on_thread(const Problem& problem, const Task& task) {
  thread_local auto kernel = std::make_unique<Kernel>();
  kernel->run(problem, task);
}

// Calls `function(start, count)` for each page's share of these keys. `start` is that of the head.
void for_each_page(const Problem& problem, const Cache& cache, const Sequence& sequence,
                   int64_t head, Range keys, auto function) {
  const View &view = cache.view, &table = problem.block_table;
  int64_t row = sequence.first_key + keys.begin, column = table ? row / view.sizes[1] : 0;
  row -= column * view.sizes[1];
  for (int64_t left = keys.size(); left; ++column, row = 0) {
    int64_t block = table ? unaligned<int32_t>(table.at(sequence.index, column)) : sequence.entry;
    int64_t count = std::min(left, view.sizes[1] - row);
    function(view.at(block, row, head), count);
    left -= count;
  }
}

// One head of some consecutive keys, as whole vectors.
struct Tile {
  c10::ScalarType type;
  int64_t count, vectors;
  const int64_t* offsets;
  // The last is repeated up to a multiple of four.
  std::array<const char*, kMostTileKeys> heads;

  const char* at(int64_t key, int64_t index) const { return heads[key] + offsets[index]; }

  template <class T>
  Floats vector(int64_t key, int64_t index) const {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // One shuffle, where `load` takes two instructions from the units that also multiply.
    if constexpr (std::is_same_v<T, c10::BFloat16>) {
      constexpr Bits kToHighHalves = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
      __m256i twice = _mm256_broadcastsi128_si256(unaligned<__m128i>(at(key, index)));
      return Floats(_mm256_shuffle_epi8(twice, __m256i(kToHighHalves)));
    }
#endif
    return load(reinterpret_cast<const T*>(at(key, index)));
  }
};

class TileReader {
 public:
  // The tile points into the cache if it can, and otherwise to a copy in this reader.
  const Tile& read(const Problem& problem, const Cache& cache, const Sequence& sequence,
                   int64_t head, Range keys);

 private:
  void copy_as_floats(const Cache& cache);

  Tile tile_;
  Scratch copy_;
  std::vector<int64_t> copy_offsets_;
};

}  // namespace anynpu::attention
