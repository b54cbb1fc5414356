// Note [Graphs]
// A capture records each task on a tape, bound to its addresses, and runs nothing. The tape is cut
// into pieces wherever the host has to step in: at ExternalEvents, at host callbacks and around
// task groups. All the streams of a capture meet at each cut.
//
// A replay is one job on the caller's stream. It works through the steps until one holds the
// stream, and whoever opens that gate carries on from there. On the CPU a piece is replayed by
// running its tasks. On CUDA each piece is also captured as a CUDA graph, and the pieces between
// two stops are launched as one. Each launch leaves the GPU idle for a moment, so while it has
// enough to do, a stop keeps its pieces back for a later launch.
#pragma once

#include <map>
#include <variant>

#include "device/failures.h"
#include "device/moves.h"
#include "engines/graphs.h"
#include "graphs/flag.h"
#include "graphs/launch.h"

namespace anynpu {

struct Piece {
  std::vector<std::shared_ptr<Launch>> launches;
  std::shared_ptr<Kernels> kernels;  // if null, replays run the launches
  // What the kernels draw from, if they do, and which of the graph's generators it stands for.
  at::Generator engine_generator;
  size_t generator = 0;
  Tensors constants;  // which its kernels read, though no launch names them
  // The last stream that the allocator was told uses the tensors of this piece.
  const Stream* last_user = nullptr;
  // The pinned memory that it copies to or from, with the address that it had.
  std::vector<std::pair<c10::Storage, const void*>> pinned;

  // The moves that concern it, as of an epoch. See Note [Moved storages].
  struct MovedOperand {
    std::shared_ptr<Move> move;
    bool is_written;
  };
  std::vector<MovedOperand> moved;
  uint64_t move_epoch = 0;
};

// While this lives, the calling thread's kernels are being captured into `piece`.
class CapturingInto {
 public:
  explicit CapturingInto(std::shared_ptr<Piece> piece);
  ~CapturingInto();
  CapturingInto(const CapturingInto&) = delete;

 private:
  const std::shared_ptr<Piece> piece_;
  Piece* const previous_;
  const ActingFor acting_{replayers()};
};

// Called by a task for an engine tensor of its own that its kernels will read. The memory is not
// reused until they have run, or if they are being captured, for as long as they may be replayed.
ANYNPU_API void keep_for_kernels(const at::Tensor& constant);

// Integers for device memory that a graph's groups read.
struct Write {
  at::Tensor target;  // an engine tensor
  std::vector<int32_t> values;
};

// A piece that updates may replace.
class ANYNPU_API Group {
 public:
  Group(std::shared_ptr<Piece> captured, std::shared_ptr<EnginePool> pool);

  std::shared_ptr<Piece> current() const;
  // The next replay to reach the group makes `write` first, on its own stream.
  void install(std::shared_ptr<Piece> replacement, std::optional<Write> write);
  std::shared_ptr<Piece> take(std::vector<Write>& writes);

  // What a replacement must have in common with each captured launch.
  struct Expected {
    std::string name;
    bool is_random;
    DrawSlot draw;
  };
  std::vector<Expected> expected;
  const std::shared_ptr<EnginePool> pool;  // that it was captured in
  // Replacements are taken to be like the captured kernels in this.
  const bool is_linkable;
  std::atomic<bool> is_being_updated = false;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Piece> piece_;
  std::optional<Write> write_;
};

struct WaitStep {
  std::shared_ptr<Flag> flag;
  std::string name;
};
struct RecordStep {
  std::shared_ptr<Flag> flag;
};
// Runs on the host with the stream current. It may return a gate to hold the stream.
using HostStep = std::function<std::shared_ptr<Gate>()>;

// Some groups, with the pieces that they had when the super kernel took those in.
struct Assumption {
  std::vector<std::pair<std::shared_ptr<Group>, std::shared_ptr<Piece>>> pieces;
  std::atomic<bool> has_failed = false;
};
// The steps from `kIf` to `kElse` run if the assumption holds, and otherwise those up to `kEnd`.
// Branches do not nest, and have no flags in them.
struct BranchStep {
  enum class Kind { kIf, kElse, kEnd } kind;
  std::shared_ptr<Assumption> assumption;
};

using Step = std::variant<std::shared_ptr<Piece>, std::shared_ptr<Group>, WaitStep, RecordStep,
                          HostStep, BranchStep>;

// One line of the tape, for people.
struct TapeEntry {
  enum class Kind { kLaunch, kEventRecord, kEventWait, kFlagRecord, kFlagWait, kHost };

  Kind kind;
  std::string name;
  c10::StreamId stream;
  std::string source;
  uint64_t event = 0;  // pairs a wait with its record
  int group = -1;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

// Where a scope of the super kernel begins or ends.
struct ScopeMarker {
  std::optional<std::string> name;
  bool begins;
  size_t entry;  // the next one of the tape
};

// What a replay works through.
struct Schedule {
  std::shared_ptr<EnginePool> pool;
  std::unique_ptr<KernelCapturer> capturer;
  std::vector<Step> steps;
  std::function<void()> on_failure;

  // By their first and last step.
  std::map<std::pair<size_t, size_t>, std::unique_ptr<KernelChain>> chains;
  std::mutex chains_mutex;
};

// What a capture makes.
class ANYNPU_API Program {
 public:
  struct GeneratorUse {
    std::shared_ptr<Draw> state;
    uint64_t advance;
  };

  // Null until the capture has finished.
  std::shared_ptr<Schedule> schedule() const;
  // Replays that have been queued keep the schedule that they had.
  void install(std::shared_ptr<Schedule> schedule);

  c10::DeviceIndex device;
  std::vector<GeneratorUse> generators;
  std::vector<TapeEntry> tape;
  std::vector<ScopeMarker> scope_markers;

  // The next replay to reach a group makes these on its own stream, so no earlier one sees them.
  std::map<const void*, Write> pending_writes;
  std::mutex writes_mutex;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Schedule> schedule_;
};

// Queues a replay on the current stream of the program's device, and returns that stream.
Stream& replay(std::shared_ptr<Program> program);

}  // namespace anynpu
