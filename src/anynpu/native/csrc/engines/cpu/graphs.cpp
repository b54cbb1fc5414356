// A CPU graph is its tape, so all that the engine adds is the memory.
#include "engines/cpu/graphs.h"

#include <set>

#include "device/devices.h"

namespace anynpu::cpu {
namespace {

constexpr size_t kBlockGranule = 512;
// Small blocks are not cut from large segments, which a small result would keep from being freed.
constexpr size_t kLargestSmallBlock = 1 << 20;

// One allocation from the device. A tensor that outlives its graph pool keeps only its own segment.
class Segment {
 public:
  Segment(Pool& source, size_t size)
      : source_(source), data(static_cast<char*>(source.allocate(size))), size(size) {
    source_.count_idle(size);
  }
  ~Segment() {
    source_.count_idle(-size);
    Pool::release(data);
  }

  Pool& source_;
  char* const data;
  const size_t size;
};

// Best fit, with splitting, so that graphs of many sizes share what the largest one needed. Replays
// run a tape in the order of its capture, so a freed block suits any stream at once.
class GraphArena final : public EnginePool,
                         public c10::Allocator,
                         public std::enable_shared_from_this<GraphArena> {
 public:
  explicit GraphArena(Pool& source) : source_(source) {}

  c10::Allocator* allocator() override { return this; }
  std::unique_ptr<KernelCapturer> new_capturer() override { return nullptr; }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, c10::Device(c10::kCPU)};
    size_t size = (bytes + kBlockGranule - 1) / kBlockGranule * kBlockGranule;
    std::lock_guard lock(mutex_);
    auto& sizes = by_size(size);
    auto fit = sizes.lower_bound({size, nullptr});
    Span span;
    if (fit == sizes.end()) {
      auto segment = std::make_shared<Segment>(source_, size);
      span = {segment->data, size, segment};
    } else {
      span = take(by_address_.find(fit->second));
    }
    if (span.size > size) add({span.data + size, span.size - size, span.segment});
    source_.count_idle(-size);
    auto* block = new Block{{span.data, size, std::move(span.segment)}, weak_from_this()};
    return {span.data, block, &release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct Span {
    char* data;
    size_t size;
    std::shared_ptr<Segment> segment;
  };
  struct Block {
    Span span;
    std::weak_ptr<GraphArena> arena;
  };
  using Spans = std::map<char*, Span>;
  using Sizes = std::set<std::pair<size_t, char*>>;

  static void release(void* context) {
    if (is_in_bad_fork()) return;
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->span.segment->source_.count_idle(block->span.size);
    if (auto arena = block->arena.lock()) arena->merge(std::move(block->span));
  }

  void merge(Span span) {
    std::lock_guard lock(mutex_);
    auto after = by_address_.find(span.data + span.size);
    if (after != by_address_.end() && after->second.segment == span.segment) {
      span.size += take(after).size;
    }
    if (auto next = by_address_.lower_bound(span.data); next != by_address_.begin()) {
      const Span& before = std::prev(next)->second;
      if (before.segment == span.segment && before.data + before.size == span.data) {
        span.data = before.data;
        span.size += take(std::prev(next)).size;
      }
    }
    add(std::move(span));
  }

  Sizes& by_size(size_t segment) { return by_size_[segment > kLargestSmallBlock]; }

  void add(Span span) {
    by_size(span.segment->size).emplace(span.size, span.data);
    by_address_.emplace(span.data, std::move(span));
  }

  Span take(Spans::iterator position) {
    Span span = std::move(by_address_.extract(position).mapped());
    by_size(span.segment->size).erase({span.size, span.data});
    return span;
  }

  Pool& source_;
  std::mutex mutex_;
  // The free spans.
  Spans by_address_;
  Sizes by_size_[2];
};

}  // namespace

std::shared_ptr<EnginePool> new_graph_pool(Pool& source) {
  return std::make_shared<GraphArena>(source);
}

}  // namespace anynpu::cpu
