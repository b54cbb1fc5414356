#pragma once

#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <numeric>
#include <vector>

namespace anynpu::packages {

// Shares out a package's runners. A run takes one, and a change of constants takes all. A change
// that waits goes before new runs, so that a busy server cannot starve it.
class Turns {
 public:
  explicit Turns(size_t runners) : count_(runners), idle_(runners) {
    std::iota(idle_.begin(), idle_.end(), 0);
  }

  template <class Body>
  auto with_one(Body&& body) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !closed_ && !idle_.empty(); });
    size_t runner = idle_.back();
    idle_.pop_back();
    lock.unlock();
    auto returned = c10::make_scope_exit([&] { change([&] { idle_.push_back(runner); }); });
    return body(runner);
  }

  template <class Body>
  void with_all(Body&& body) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !closed_; });
    closed_ = true;
    changed_.wait(lock, [this] { return idle_.size() == count_; });
    lock.unlock();
    auto returned = c10::make_scope_exit([&] { change([&] { closed_ = false; }); });
    body();
  }

 private:
  template <class Change>
  void change(Change&& apply) {
    std::lock_guard lock(mutex_);
    apply();
    changed_.notify_all();
  }

  const size_t count_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<size_t> idle_;
  bool closed_ = false;
};

}  // namespace anynpu::packages
