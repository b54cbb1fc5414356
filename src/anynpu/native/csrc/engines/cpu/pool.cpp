#include "engines/cpu/pool.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <unordered_set>

namespace anynpu::cpu {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;

constexpr size_t kAlignment = 64;

// Sits in front of the data, so a block is found from its pointer alone.
struct alignas(kAlignment) Pool::Block {
  Pool* pool;
  size_t size;
  size_t requested;
  Block* next;
};

namespace {

// As on a card and in torch.cuda, so that statistics read the same on both engines.
constexpr size_t kGranule = 512;
constexpr size_t kLargestSmall = 1 << 20;

// A forked child frees inherited tensors, but may have inherited a locked mutex too.
bool in_forked_child = false;
[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

// The data of every block of every pool, cached or in use.
std::mutex blocks_mutex;
auto& blocks = *new std::unordered_set<void*>;

// Large blocks are mapped, because malloc would keep the pages of those that the pool gives up.
void* obtain(size_t bytes, bool large) {
  if (!large) return std::aligned_alloc(kAlignment, bytes);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? nullptr : memory;
}

void give_up(void* memory, size_t bytes, bool large) {
  large ? void(munmap(memory, bytes)) : std::free(memory);
}

void add(StatArray& stats, size_t block_size, size_t amount) {
  stats[0].increase(amount);
  stats[block_size <= kLargestSmall ? 1 : 2].increase(amount);
}

void subtract(StatArray& stats, size_t block_size, size_t amount) {
  stats[0].decrease(amount);
  stats[block_size <= kLargestSmall ? 1 : 2].decrease(amount);
}

void for_each_stat(c10::CachingDeviceAllocator::DeviceStats& stats, void (Stat::*reset)()) {
  for (auto* array : {&stats.allocation, &stats.allocated_bytes, &stats.requested_bytes,
                      &stats.segment, &stats.reserved_bytes}) {
    for (Stat& stat : *array) (stat.*reset)();
  }
}

}  // namespace

size_t total_memory() {
  static const size_t total = [] {
    size_t machine = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    size_t cgroup = 0;
    return std::ifstream("/sys/fs/cgroup/memory.max") >> cgroup ? std::min(machine, cgroup)
                                                                : machine;
  }();
  return total;
}

void* Pool::allocate(size_t bytes) {
  std::lock_guard lock(mutex_);
  size_t in_use = stats_.allocated_bytes[0].current;
  if (bytes > limit_ || in_use + bytes > limit_) out_of_memory(bytes);

  size_t size = (bytes + kGranule - 1) / kGranule * kGranule;
  Block* block = take_cached(size);
  if (!block) block = take_new(size);
  block->requested = bytes;
  add(stats_.allocation, block->size, 1);
  add(stats_.allocated_bytes, block->size, block->size);
  add(stats_.requested_bytes, block->size, bytes);
  return block + 1;
}

void Pool::release(void* data) {
  if (in_forked_child) return;
  Block* block = static_cast<Block*>(data) - 1;
  Pool& pool = *block->pool;
  std::lock_guard lock(pool.mutex_);
  subtract(pool.stats_.allocation, block->size, 1);
  subtract(pool.stats_.allocated_bytes, block->size, block->size);
  subtract(pool.stats_.requested_bytes, block->size, block->requested);
  block->next = std::exchange(pool.cached_[block->size], block);
}

bool Pool::owns(void* data) {
  std::unique_lock lock(blocks_mutex, std::defer_lock);
  if (!in_forked_child) lock.lock();
  return blocks.count(data);
}

Pool::Block* Pool::take_cached(size_t size) {
  // A little slack lets a tensor that grows every step, like a KV cache, find a block.
  size_t largest = size > kLargestSmall ? size + size / 32 : size;
  for (auto it = cached_.lower_bound(size); it != cached_.end() && it->first <= largest; ++it) {
    if (it->second) return std::exchange(it->second, it->second->next);
  }
  return nullptr;
}

Pool::Block* Pool::take_new(size_t size) {
  high_water_ = std::max<size_t>(high_water_, stats_.allocated_bytes[0].current + size);
  shrink_to(high_water_ - size);
  void* memory = obtain(sizeof(Block) + size, size > kLargestSmall);
  if (!memory) {
    ++stats_.num_alloc_retries;
    shrink_to(0);
    memory = obtain(sizeof(Block) + size, size > kLargestSmall);
  }
  if (!memory) out_of_memory(size);
  ++stats_.num_device_alloc;
  add(stats_.segment, size, 1);
  add(stats_.reserved_bytes, size, size);
  auto* block = new (memory) Block{this, size, 0, nullptr};
  std::lock_guard lock(blocks_mutex);
  blocks.insert(block + 1);
  return block;
}

// Frees cached blocks until no more than `reserved` bytes are held, or none is left.
void Pool::shrink_to(size_t reserved) {
  while (!cached_.empty() && size_t(stats_.reserved_bytes[0].current) > reserved) {
    // The smallest block that is enough, else the largest there is.
    auto it = cached_.lower_bound(stats_.reserved_bytes[0].current - reserved);
    if (it == cached_.end()) --it;
    if (Block* block = it->second) {
      it->second = block->next;
      ++stats_.num_device_free;
      subtract(stats_.segment, block->size, 1);
      subtract(stats_.reserved_bytes, block->size, block->size);
      std::lock_guard lock(blocks_mutex);
      blocks.erase(block + 1);
      give_up(block, sizeof(Block) + block->size, block->size > kLargestSmall);
    }
    if (!it->second) cached_.erase(it);
  }
}

void Pool::out_of_memory(size_t bytes) {
  ++stats_.num_ooms;
  TORCH_CHECK_WITH(OutOfMemoryError, false, "NPU out of memory. Tried to allocate ",
                   format_size(bytes), " on npu:", int(npu_), ", which has ",
                   format_size(stats_.allocated_bytes[0].current), " in use and a limit of ",
                   format_size(limit_), ".");
}

void Pool::empty_cache() {
  std::lock_guard lock(mutex_);
  shrink_to(0);
  high_water_ = stats_.allocated_bytes[0].current;
}

size_t Pool::limit() {
  std::lock_guard lock(mutex_);
  return limit_;
}

void Pool::set_limit(size_t bytes) {
  std::lock_guard lock(mutex_);
  limit_ = bytes;
}

c10::CachingDeviceAllocator::DeviceStats Pool::stats() {
  std::lock_guard lock(mutex_);
  auto stats = stats_;
  stats.allocated_bytes[0].current -= idle_;
  // A block is never still in use by a stream after it was freed.
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  stats.max_split_size = -1;
  return stats;
}

void Pool::reset_peak_stats() {
  std::lock_guard lock(mutex_);
  for_each_stat(stats_, &Stat::reset_peak);
}

void Pool::reset_accumulated_stats() {
  std::lock_guard lock(mutex_);
  for_each_stat(stats_, &Stat::reset_accumulated);
  stats_.num_alloc_retries = stats_.num_ooms = 0;
  stats_.num_device_alloc = stats_.num_device_free = 0;
}

}  // namespace anynpu::cpu
