#include "attention/cpp/narrow.h"

#include "attention/cpp/formats.h"
#include "attention/cpp/lookahead.h"
#include "attention/cpp/rows.h"

namespace anynpu::attention::narrow {
namespace {

constexpr int64_t kTileKeys = 32;
// A tile of all the heads, and the one that is being fetched, stay in the second-level cache.
constexpr int64_t kTileBytes = 64 << 10;
constexpr int kRowsAtOnce = 4;

// The sums that each of so many rows keeps in registers.
template <int kRows>
constexpr int kSums = 4 * kRows <= kRegisters / 2 ? 4 : 2;

using Scores = float[kTileKeys];
using Cursor = Lookahead::Cursor;

// GCC would load a vector again for each product, and loads are what limits these loops.
Floats in_register(Floats numbers) {
#ifdef __AVX2__
  asm("" : "+v"(numbers));
#endif
  return numbers;
}

template <class Format, class T, int kRows>
Cursor add_scores(const Tile& keys, const Floats* queries, int64_t query_stride, Scores* scores,
                  Cursor ahead) {
  constexpr int kKeys = kSums<kRows>;
  for (int64_t first = 0; first < keys.count; first += 4) {
    Floats products[kRows][4] = {};
#pragma GCC unroll 2
    for (int part = 0; part < 4; part += kKeys) {
      for (int64_t v = 0; v < keys.vectors; v += Format::kPerWord) {
        ahead.fetch<kKeys * Format::kPerWord * kLanes * sizeof(T)>();
        // Pairs are multiplied as they are stored.
        using Stored = std::conditional_t<Format::kPerWord == 1, T, float>;
        Floats key[kKeys];
        for (int j = 0; j < kKeys; ++j) key[j] = keys.vector<Stored>(first + part + j, v);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          Floats query = in_register(queries[r * query_stride + v]);
#pragma GCC unroll 4
          for (int j = 0; j < kKeys; ++j) {
            products[r][part + j] = Format::multiply_add(products[r][part + j], key[j], query);
          }
        }
      }
    }
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      Quad total = unaligned<Quad>(scores[r] + first) + sums(products[r]);
      std::memcpy(scores[r] + first, &total, sizeof total);
    }
  }
  return ahead;
}

// Adds to kVectors vectors of each row's sum, from `first`.
template <class Format, class T, int kRows, int kVectors>
Cursor add_values(const Tile& values, int64_t first, const Scores* weights, const float* decays,
                  Floats* sums, Cursor ahead) {
  Floats kept[kRows][kVectors];
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v)
      kept[r][v] = sums[r * values.vectors + first + v] * decays[r];
  }
  for (int64_t j = 0; j < values.count; j += Format::kPerWord) {
    ahead.fetch<kVectors * Format::kPerWord * kLanes * sizeof(T)>();
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      Floats value;
      if constexpr (Format::kPerWord == 1) {
        value = values.vector<T>(j, first + v);
      } else {
        value = Format::interleave(values.at(j, first + v), values.at(j + 1, first + v));
      }
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        kept[r][v] =
            Format::multiply_add(kept[r][v], value, splat(weights[r][j / Format::kPerWord]));
      }
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) sums[r * values.vectors + first + v] = kept[r][v];
  }
  return ahead;
}

// Calls `function<T, kRows>(first)` for runs of rows that fit in registers.
template <class Format, int kRows = kRowsAtOnce>
void for_runs(c10::ScalarType type, Range rows, auto function) {
  for (; rows.size() >= kRows; rows.begin += kRows) {
    auto run = [&]<class T>(T*) { function.template operator()<T, kRows>(rows.begin); };
    if constexpr (Format::kPerWord == 1) {
      with_type(type, run);
    } else {
      run(static_cast<c10::BFloat16*>(nullptr));
    }
  }
  if constexpr (kRows > 1) for_runs<Format, kRows - 1>(type, rows, function);
}

// Rounds float32 numbers to the format, in place. They then fill the start of their memory.
template <class Format>
void narrow_in_place(float* numbers, int64_t count) {
  for (int64_t i = 0; Format::kPerWord > 1 && i < count; i += kLanes) {
    store(reinterpret_cast<c10::BFloat16*>(numbers) + i, load(numbers + i));
  }
}

// Turns scores into weights. Returns the factor by which the earlier weights shrink.
float weigh(Scores& scores, int64_t count, Softmax& softmax) {
  std::fill(scores + count, scores + ceil_div(count, kLanes) * kLanes, -kInfinity);
  Floats highest = splat(softmax.highest), total = {};
  for (int64_t j = 0; j < count; j += kLanes) highest = larger(highest, load(scores + j));
  highest = fold(highest, [](Floats a, Floats b) { return larger(a, b); });
  float decay = 1;
  // The highest score seldom rises, so the weights need not wait to know it.
  if (highest[0] > softmax.highest) {
    decay = exp(softmax.highest - highest)[0];
    softmax.highest = highest[0];
  }
  Floats base = baseline(splat(softmax.highest));
  for (int64_t j = 0; j < count; j += kLanes) {
    Floats weights = exp(load(scores + j) - base);
    store(scores + j, weights);
    total += weights;
  }
  softmax.total = softmax.total * decay + fold(total, std::plus())[0];
  return decay;
}

int64_t keys_of_tile(const Problem& problem, const Task& task) {
  int64_t bytes = task.heads.size() * problem.key.size * c10::elementSize(problem.key.view.type);
  return bytes * kTileKeys > kTileBytes ? kTileKeys / 2 : kTileKeys;
}

template <class Format>
class Kernel {
 public:
  void run(const Problem& problem, const Task& task) {
    start(problem, task);
    int64_t step = keys_of_tile(problem, task);
    auto tile_at = [&](int64_t first) { return Range{first, first + step} & task.keys; };
    for (Range keys = tile_at(task.keys.begin); keys.size(); keys = tile_at(keys.end)) {
      lookahead_.clear();
      lookahead_.add(problem, problem.value, task, keys);
      lookahead_.add(problem, problem.key, task, tile_at(keys.end));
      lookahead_.add(problem, problem.key_rope, task, tile_at(keys.end));
      ahead_ = lookahead_.cursor();
      // The heads of a token are usually neighbours in memory, so they take turns.
      auto [first, last] = task.heads;
      for (int64_t head = first; head < last; ++head) weigh_keys(problem, task, head, keys);
      for (int64_t head = first; head < last; ++head) sum_values(problem, task, head, keys);
    }
    for (int64_t r = 0; r < std::ssize(rows_); ++r) {
      rows_[r].deliver(softmaxes_[r], sums_ + r * problem.value.vectors);
    }
  }

 private:
  void start(const Problem& problem, const Task& task) {
    int64_t count = task.heads.size() * task.rows.size(), width = problem.query_vectors();
    queries_ = scratch_.take(count * (width + problem.value.vectors + kTileKeys / kLanes));
    sums_ = queries_ + count * width;
    scores_ = reinterpret_cast<Scores*>(sums_ + count * problem.value.vectors);
    decays_.resize(count);
    std::fill_n(sums_, count * problem.value.vectors, Floats{});
    softmaxes_.assign(count, {});
    rows_.clear();
    scales_.clear();
    Floats* query = queries_;
    for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
      for (int64_t r = task.rows.begin; r < task.rows.end; ++r, query += width) {
        scales_.push_back(rows_.emplace_back(problem, task, head, r).read_query(query));
        for (int64_t v = 0; v < width; v += 2) {
          narrow_in_place<Format>(reinterpret_cast<float*>(query + v), 2 * kLanes);
        }
      }
    }
  }

  void weigh_keys(const Problem& problem, const Task& task, int64_t head, Range keys) {
    Range rows = rows_of(task, head);
    std::memset(scores_ + rows.begin, 0, rows.size() * sizeof(Scores));
    int64_t width = problem.query_vectors();
    auto score = [&](const Cache& cache, const Floats* queries) {
      const Tile& tile = reader_.read(problem, cache, *task.sequence, head, keys);
      for_runs_of(tile, rows, [&]<class T, int kRows>(int64_t r, Cursor ahead) {
        return add_scores<Format, T, kRows>(tile, queries + r * width, width, scores_ + r, ahead);
      });
    };
    score(problem.key, queries_);
    if (problem.key_rope.size) score(problem.key_rope, queries_ + problem.key.vectors);

    for (int64_t r = rows.begin; r < rows.end; ++r) {
      float scale = scales_[r];
      for (float& score : scores_[r]) score *= scale;
      rows_[r].mask(keys, scores_[r], 1);
      decays_[r] = weigh(scores_[r], keys.size(), softmaxes_[r]);
      narrow_in_place<Format>(scores_[r], keys.size());
    }
  }

  void sum_values(const Problem& problem, const Task& task, int64_t head, Range keys) {
    const Tile& tile = reader_.read(problem, problem.value, *task.sequence, head, keys);
    for_runs_of(tile, rows_of(task, head), [&]<class T, int kRows>(int64_t r, Cursor ahead) {
      constexpr int kVectors = kSums<kRows>;
      Floats* sums = sums_ + r * tile.vectors;
      int64_t v = 0;
      for (; v + kVectors <= tile.vectors; v += kVectors) {
        ahead =
            add_values<Format, T, kRows, kVectors>(tile, v, scores_ + r, &decays_[r], sums, ahead);
      }
      for (; v < tile.vectors; ++v) {
        ahead = add_values<Format, T, kRows, 1>(tile, v, scores_ + r, &decays_[r], sums, ahead);
      }
      return ahead;
    });
  }

  // Only the first run prefetches, since the others read nothing new.
  void for_runs_of(const Tile& tile, Range rows, auto function) {
    for_runs<Format>(tile.type, rows, [&]<class T, int kRows>(int64_t r) {
      bool is_first = r == rows.begin;
      Cursor ahead = function.template operator()<T, kRows>(r, is_first ? ahead_ : Cursor());
      if (is_first) ahead_ = ahead;
    });
  }

  static Range rows_of(const Task& task, int64_t head) {
    int64_t first = (head - task.heads.begin) * task.rows.size();
    return {first, first + task.rows.size()};
  }

  TileReader reader_;
  Lookahead lookahead_;
  Cursor ahead_;
  std::vector<Row> rows_;
  std::vector<Softmax> softmaxes_;
  std::vector<float> scales_, decays_;
  Scratch scratch_;
  Floats *queries_, *sums_;
  Scores* scores_;
};

}  // namespace

void run(const Problem& problem, const Task& task) {
#ifdef __AVX512BF16__
  auto holds_pairs = [](const Cache& cache) {
    return !cache.size || (cache.view.type == c10::kBFloat16 && !cache.offsets.empty() &&
                           cache.view.sizes[4] % (2 * kLanes) == 0);
  };
  if (Pairs::suit(problem) && holds_pairs(problem.key) && holds_pairs(problem.key_rope) &&
      holds_pairs(problem.value)) {
    return run_on_thread<Kernel<Pairs>>(problem, task);
  }
#endif
  run_on_thread<Kernel<Singles>>(problem, task);
}

}  // namespace anynpu::attention::narrow
