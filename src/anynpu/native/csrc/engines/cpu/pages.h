#pragma once

#include <cstddef>
#include <map>
#include <set>

namespace anynpu::cpu {

// Mapped pages that no block uses. Runs of them are split and merged, so a block of any size finds
// pages that are faulted in already. Unlike malloc's, any run can go back to the system.
class SparePages {
 public:
  static size_t round_up(size_t bytes);

  size_t bytes() const { return bytes_; }
  // The size of each run, by its address.
  const std::map<char*, size_t>& runs() const { return by_address_; }
  // The best fit, or null. Every size here is a whole number of pages.
  char* take(size_t size);
  void put(char* start, size_t size);
  // Unmaps the shortest runs until `kept` bytes are left.
  void shrink_to(size_t kept);

 private:
  void add(char* start, size_t size);
  size_t remove(char* start);

  std::map<char*, size_t> by_address_;
  std::set<std::pair<size_t, char*>> by_size_;
  size_t bytes_ = 0;
};

}  // namespace anynpu::cpu
