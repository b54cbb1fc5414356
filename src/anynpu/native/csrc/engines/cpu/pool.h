#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <mutex>

#include "export.h"

namespace anynpu::cpu {

// Bytes that this process may use: the machine's memory, or its cgroup's limit if that is lower.
ANYNPU_API size_t total_memory();

// One logical device's memory. Freed blocks are cached, which spares large tensors their page
// faults, but the cache never takes the pool past the most it has had in use at once.
class Pool {
 public:
  explicit Pool(c10::DeviceIndex npu) : npu_(npu) {}

  void* allocate(size_t bytes);
  static void release(void* data);
  // Whether `data` came from a pool.
  static bool owns(void* data);

  // A graph pool holds memory that no tensor uses. That counts as reserved, and not as allocated.
  void count_idle(int64_t bytes) { idle_ += bytes; }

  void empty_cache();
  size_t limit();
  void set_limit(size_t bytes);
  c10::CachingDeviceAllocator::DeviceStats stats();
  void reset_peak_stats();
  void reset_accumulated_stats();

 private:
  struct Block;

  Block* take_cached(size_t size);
  Block* take_new(size_t size);
  void shrink_to(size_t reserved);
  [[noreturn]] void out_of_memory(size_t bytes);

  const c10::DeviceIndex npu_;
  std::mutex mutex_;
  std::map<size_t, Block*> cached_;  // size -> head of a list
  size_t limit_ = total_memory();
  size_t high_water_ = 0;
  std::atomic<int64_t> idle_ = 0;
  c10::CachingDeviceAllocator::DeviceStats stats_;
};

}  // namespace anynpu::cpu
