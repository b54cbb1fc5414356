#include "engines/cpu/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace anynpu::cpu {

size_t SparePages::round_up(size_t bytes) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  return (bytes + page - 1) / page * page;
}

char* SparePages::take(size_t size) {
  auto fit = by_size_.lower_bound({size, nullptr});
  if (fit == by_size_.end()) return nullptr;
  char* start = fit->second;
  if (size_t rest = remove(start) - size) add(start + size, rest);
  return start;
}

void SparePages::put(char* start, size_t size) {
  if (by_address_.contains(start + size)) size += remove(start + size);
  if (auto next = by_address_.lower_bound(start); next != by_address_.begin()) {
    auto [before, length] = *std::prev(next);
    if (before + length == start) {
      start = before;
      size += remove(before);
    }
  }
  add(start, size);
}

void SparePages::shrink_to(size_t kept) {
  while (bytes_ > kept) {
    size_t size = std::min(by_size_.begin()->first, round_up(bytes_ - kept));
    munmap(take(size), size);
  }
}

void SparePages::add(char* start, size_t size) {
  by_address_.emplace(start, size);
  by_size_.emplace(size, start);
  bytes_ += size;
}

size_t SparePages::remove(char* start) {
  size_t size = by_address_.extract(start).mapped();
  by_size_.erase({size, start});
  bytes_ -= size;
  return size;
}

}  // namespace anynpu::cpu
