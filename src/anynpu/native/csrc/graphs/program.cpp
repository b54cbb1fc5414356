#include "graphs/program.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <bit>
#include <ranges>

namespace anynpu {
namespace {

thread_local Piece* piece_under_capture = nullptr;

bool is_flag(const Step& step) {
  return std::holds_alternative<WaitStep>(step) || std::holds_alternative<RecordStep>(step);
}

std::vector<Piece::MovedOperand> moved_operands(const Piece& piece) {
  std::vector<Piece::MovedOperand> found;
  for (const std::shared_ptr<Move>& move : Move::all()) {
    auto has_moved = [&](const at::Tensor& tensor) {
      return tensor.defined() && tensor.has_storage() && move->left(tensor.storage().data());
    };
    bool is_used = false, is_written = false;
    for (const auto& launch : piece.launches) {
      bool reads = std::ranges::any_of(launch->inputs, has_moved);
      is_used |= reads;
      is_written |= std::ranges::any_of(launch->outputs, has_moved);
      for (size_t position : launch->task.writes) is_written |= has_moved(launch->inputs[position]);
      // Batch norm updates its statistics without saying so.
      is_written |= reads && launch->task.name.find("batch_norm") != std::string::npos;
    }
    if (is_used || is_written) found.push_back({move, is_written});
  }
  return found;
}

class Replay {
 public:
  Replay(std::shared_ptr<Program> program, Stream& stream)
      : program_(std::move(program)), schedule_(program_->schedule()), stream_(stream) {
    for (const auto& [state, advance] : program_->generators) {
      draws_.push_back(reserve_draws(*state, advance));
    }
  }

  // Goes as far as it can. Returns the gate that stopped it, or null at the end.
  std::shared_ptr<Gate> operator()() {
    // After a stall, the rest would run with arguments that nobody has updated.
    if (stopped_at_ && stopped_at_->stall()) {
      defer_failure(stopped_at_->stall(), stream_);
      has_failed_ = has_stalled_ = true;
    }
    ReplayScope scope(stream_);
    stopped_at_ = nullptr;
    try {
      advance();
    } catch (...) {
      if (schedule_->on_failure) schedule_->on_failure();
      auto rest = schedule_->steps | std::views::drop(next_);
      ready_.clear();
      make_writes();  // they are meant for later replays too
      if (!stopped_at_ && std::ranges::none_of(rest, is_flag)) throw;
      // A record that was left over would let the next replay pass its gate before its update.
      defer_failure(std::current_exception(), stream_);
      has_failed_ = true;
      advance();
    }
    return stopped_at_;
  }

 private:
  struct Ready {
    size_t step;
    size_t gates_passed;
    std::shared_ptr<Kernels> kernels;
  };

  void advance() {
    for (; !stopped_at_ && next_ < schedule_->steps.size(); ++next_) {
      const Step& step = schedule_->steps[next_];
      if (is_skipping_ && !std::holds_alternative<BranchStep>(step)) continue;
      if (!has_failed_ || is_flag(step)) std::visit([this](auto& each) { take(each); }, step);
    }
    stopped_at_ ? keep_engine_busy() : launch_ready();
  }

  void take(const std::shared_ptr<Piece>& piece) {
    for (const auto& [storage, address] : piece->pinned) {
      TORCH_CHECK(
          storage.data() == address,
          "NPUGraph.replay: the graph copies with a pinned tensor that has since been resized "
          "or moved to shared memory. Capture it again, or share a copy of the tensor.");
    }
    if (uint64_t epoch = Move::epoch(); std::exchange(piece->move_epoch, epoch) != epoch) {
      piece->moved = moved_operands(*piece);
    }
    if (C10_LIKELY(piece->moved.empty())) return run(piece);
    launch_ready();
    for (const auto& [move, is_written] : piece->moved) move->fetch(stream_);
    run(piece);
    launch_ready();
    for (const auto& [move, is_written] : piece->moved) {
      if (is_written) move->write_back(stream_);
    }
  }

  void run(const std::shared_ptr<Piece>& piece) {
    keep_for_stream(*piece);
    bool random = piece->engine_generator.defined();
    if (piece->kernels && piece->kernels->is_linkable() && !random) {
      ready_.push_back({next_, gates_passed_, piece->kernels});
      return;
    }
    launch_ready();
    if (piece->kernels) {
      if (random) engine().position(piece->engine_generator, draws_[piece->generator]);
      piece->kernels->launch_alone();
      return;
    }
    for (const auto& launch : piece->launches) {
      std::optional<RandomScope> numbers;
      if (launch->task.randomness != Randomness::kNone) {
        auto [seed, offset] = draws_[launch->draw.generator];
        numbers.emplace(stream_.where.device, Draw{seed, offset + launch->draw.offset},
                        launch->task.randomness);
      }
      launch->run();
    }
  }

  std::shared_ptr<Piece> pass(Group& group) {
    std::unique_lock lock(program_->writes_mutex);
    for (auto& [address, write] : std::exchange(program_->pending_writes, {})) {
      writes_.push_back(std::move(write));
    }
    lock.unlock();
    return passed_.emplace_back(group.take(writes_));
  }

  void take(const std::shared_ptr<Group>& group) { take(pass(*group)); }

  void take(const BranchStep& branch) {
    if (branch.kind != BranchStep::Kind::kIf) {
      is_skipping_ = branch.kind == BranchStep::Kind::kElse && !is_skipping_;
      return;
    }
    for (const auto& [group, piece] : branch.assumption->pieces) {
      is_skipping_ |= pass(*group) != piece;
    }
    if (is_skipping_) branch.assumption->has_failed = true;
  }

  void take(const WaitStep& wait) {
    if (has_stalled_) return wait.flag->forsake();
    stopped_at_ = wait.flag->take(stream_, wait.name);
    was_interrupted_ |= stopped_at_ && gates_passed_ > 0;
    ++gates_passed_;
  }

  void take(const RecordStep& record) {
    launch_ready();
    record.flag->set(stream_);
  }

  void take(const HostStep& host) {
    launch_ready();
    stopped_at_ = host();
  }

  // CUDA copies a small block of pageable memory without waiting for the stream. Neighbours share
  // one copy.
  void make_writes() {
    std::vector<Write> writes = std::exchange(writes_, {});
    for (auto next = writes.begin(); next != writes.end();) {
      auto& [target, values] = *next++;
      for (; next != writes.end() && next->target.is_alias_of(target) &&
             next->target.const_data_ptr() == target.const_data_ptr<int32_t>() + values.size();
           ++next) {
        values.insert(values.end(), next->values.begin(), next->values.end());
      }
      int64_t count = values.size();
      target.as_strided({count}, {1}).copy_(at::from_blob(values.data(), {count}, at::kInt), true);
    }
  }

  // An update or a reset may free the piece's tensors while the engine is still reading them.
  void keep_for_stream(Piece& piece) const {
    if (!schedule_->capturer || std::exchange(piece.last_user, &stream_) == &stream_) return;
    auto keep = [this](const Tensors& tensors) {
      for (const at::Tensor& tensor : tensors) {
        if (tensor.defined() && tensor.device() == stream_.where.device) {
          engine().memory().record_stream(tensor.storage().data_ptr(), stream_.engine_stream);
        }
      }
    };
    keep(piece.constants);
    for (const auto& launch : piece.launches) {
      keep(launch->inputs);
      keep(launch->outputs);
    }
  }

  void launch_ready() {
    make_writes();
    while (!ready_.empty()) launch_range(SIZE_MAX);
    passed_.clear();
  }

  // At a closed gate. While the last launch has not even begun, another would come too early.
  void keep_engine_busy() {
    if (ready_.empty() || (last_launch_begun_ && !last_launch_begun_->query())) return;
    if (!last_launch_begun_) last_launch_begun_ = engine().new_event(/*timing=*/false);
    last_launch_begun_->record(stream_.engine_stream);
    make_writes();
    launch_range(std::bit_floor(gates_passed_ - ready_.front().gates_passed));
  }

  // Every range of steps that is launched as one costs an instantiation. So once any gate but the
  // first has been closed, a range spans a power of two of gates, and starts at a multiple of that.
  void launch_range(size_t most_gates) {
    size_t start = ready_.front().gates_passed;
    if (start != 1) most_gates = std::min(most_gates, start ? (start - 1) & -(start - 1) : 1);
    std::vector<std::shared_ptr<Kernels>> links;
    auto last = ready_.begin();
    for (; last != ready_.end(); ++last) {
      if (was_interrupted_ && last->gates_passed - start >= most_gates) break;
      links.push_back(last->kernels);
    }
    std::lock_guard lock(schedule_->chains_mutex);
    auto& chain = schedule_->chains[{ready_.front().step, std::prev(last)->step}];
    if (!chain) chain = schedule_->capturer->new_chain();
    chain->launch(links, stream_.engine_stream);
    ready_.erase(ready_.begin(), last);
  }

  const std::shared_ptr<Program> program_;
  const std::shared_ptr<Schedule> schedule_;
  Stream& stream_;
  std::vector<Draw> draws_;

  size_t next_ = 0;
  size_t gates_passed_ = 0;
  bool was_interrupted_ = false;
  bool is_skipping_ = false;
  bool has_failed_ = false;
  bool has_stalled_ = false;
  std::shared_ptr<Gate> stopped_at_;
  std::vector<Ready> ready_;
  std::vector<Write> writes_;  // for those
  std::shared_ptr<EngineEvent> last_launch_begun_;
  // Keeps the tensors of groups alive until their kernels are launched.
  std::vector<std::shared_ptr<Piece>> passed_;
};

}  // namespace

CapturingInto::CapturingInto(std::shared_ptr<Piece> piece)
    : piece_(std::move(piece)), previous_(std::exchange(piece_under_capture, piece_.get())) {}

CapturingInto::~CapturingInto() {
  piece_under_capture = previous_;
}

void keep_for_kernels(const at::Tensor& constant) {
  if (piece_under_capture) return piece_under_capture->constants.push_back(constant);
  c10::Stream entered = c10::impl::VirtualGuardImpl(engine().type).getStream(constant.device());
  engine().memory().record_stream(constant.storage().data_ptr(), entered);
}

Group::Group(std::shared_ptr<Piece> captured, std::shared_ptr<EnginePool> pool)
    : pool(std::move(pool)),
      is_linkable(captured->kernels && captured->kernels->is_linkable()),
      piece_(std::move(captured)) {
  for (const auto& launch : piece_->launches) {
    expected.push_back(
        {launch->task.name, launch->task.randomness != Randomness::kNone, launch->draw});
  }
}

std::shared_ptr<Piece> Group::current() const {
  std::lock_guard lock(mutex_);
  return piece_;
}

void Group::install(std::shared_ptr<Piece> replacement, std::optional<Write> write) {
  std::lock_guard lock(mutex_);
  piece_.swap(replacement);  // the old one may need the GIL to go, so not under the lock
  write_.swap(write);
}

std::shared_ptr<Piece> Group::take(std::vector<Write>& writes) {
  std::lock_guard lock(mutex_);
  if (write_) writes.push_back(*std::exchange(write_, std::nullopt));
  return piece_;
}

std::shared_ptr<Schedule> Program::schedule() const {
  std::lock_guard lock(mutex_);
  return schedule_;
}

void Program::install(std::shared_ptr<Schedule> schedule) {
  std::lock_guard lock(mutex_);
  schedule_.swap(schedule);  // as above
}

Stream& replay(std::shared_ptr<Program> program) {
  Stream& stream = current_stream(program->device);
  TORCH_CHECK(!stream.recorder(),
              "NPUGraph.replay() is not permitted on a stream that is capturing or updating.");
  submitter()->replaying_on.store(&stream, std::memory_order_release);
  stream.run_in_turn(Replay(std::move(program), stream));
  return stream;
}

}  // namespace anynpu
