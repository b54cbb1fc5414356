#include "attention/cpp/tiles.h"

namespace anynpu::attention {

Cache::Cache(const View& view)
    : view(view), size(view.sizes[3] * view.sizes[4]), vectors(ceil_div(size, kLanes)) {
  int64_t run = view.sizes[4];
  if (run % kLanes || view.strides[4] != int64_t(c10::elementSize(view.type))) return;
  offsets.reserve(vectors);
  for (int64_t i = 0; i < view.sizes[3]; ++i) {
    for (int64_t j = 0; j < run; j += kLanes) offsets.push_back(view.at(0, 0, 0, i, j) - view.data);
  }
}

const Tile& TileReader::read(const Problem& problem, const Cache& cache, const Sequence& sequence,
                             int64_t head, Range keys) {
  int64_t count = 0, stride = cache.view.strides[1];
  for_each_page(problem, cache, sequence, head, keys, [&](const char* place, int64_t rows) {
    for (; rows; --rows, place += stride) tile_.heads[count++] = place;
  });

  tile_.type = cache.view.type;
  tile_.count = count;
  tile_.vectors = cache.vectors;
  tile_.offsets = cache.offsets.data();
  if (cache.offsets.empty()) copy_as_floats(cache);
  for (int64_t key = count; key % 4; ++key) tile_.heads[key] = tile_.heads[count - 1];
  return tile_;
}

void TileReader::copy_as_floats(const Cache& cache) {
  const View& view = cache.view;
  Floats* copy = copy_.take(tile_.count * cache.vectors);
  for (int64_t key = 0; key < tile_.count; ++key, copy += cache.vectors) {
    copy[cache.vectors - 1] = Floats{};
    for (int64_t run = 0; run < view.sizes[3]; ++run) {
      Line line{const_cast<char*>(tile_.heads[key]) + run * view.strides[3], view.strides[4],
                view.type};
      line.read(view.sizes[4], reinterpret_cast<float*>(copy) + run * view.sizes[4]);
    }
    tile_.heads[key] = reinterpret_cast<const char*>(copy);
  }
  while (std::ssize(copy_offsets_) < cache.vectors) {
    copy_offsets_.push_back(copy_offsets_.size() * sizeof(Floats));
  }
  tile_.type = c10::kFloat;
  tile_.offsets = copy_offsets_.data();
}

}  // namespace anynpu::attention
