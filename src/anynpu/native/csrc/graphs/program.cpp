#include "graphs/program.h"

namespace anynpu {
namespace {

class Replay {
 public:
  Replay(std::shared_ptr<Program> program, Stream& stream)
      : program_(std::move(program)), stream_(stream) {
    for (const auto& [state, advance] : program_->generators) {
      draws_.push_back(reserve_draws(*state, advance));
    }
  }

  // Goes as far as it can. Returns the gate that stopped it, or null at the end.
  std::shared_ptr<Gate> operator()() {
    // After a stall, the rest would run with arguments that nobody has updated.
    if (stopped_at_ && stopped_at_->timed_out()) return nullptr;
    ReplayScope scope(stream_);
    stopped_at_ = nullptr;
    while (!stopped_at_ && next_ < program_->steps.size()) {
      std::visit([this](const auto& step) { take(step); }, program_->steps[next_]);
      ++next_;
    }
    launch_ready();
    return stopped_at_;
  }

 private:
  struct Ready {
    size_t step;
    size_t gates_passed;
    std::shared_ptr<Kernels> kernels;
  };

  void take(const std::shared_ptr<Piece>& piece) {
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
      if (launch->randomness != Randomness::kNone) {
        auto [seed, offset] = draws_[launch->draw.generator];
        numbers.emplace(stream_.where.device, Draw{seed, offset + launch->draw.offset},
                        launch->randomness);
      }
      launch->run();
    }
  }

  void take(const std::shared_ptr<Group>& group) {
    std::shared_ptr<Piece> piece = group->current();
    // The next update may free these tensors while the engine is still reading them.
    if (program_->capturer && std::exchange(piece->last_user, &stream_) != &stream_) {
      for (const auto& launch : piece->launches) {
        for (const Tensors* tensors : {&launch->inputs, &launch->outputs})
          keep_for_stream(*tensors);
      }
    }
    passed_.push_back(piece);
    take(piece);
  }

  void take(const WaitStep& wait) {
    stopped_at_ = wait.flag->take(stream_, wait.name);
    was_interrupted_ |= bool(stopped_at_);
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

  void keep_for_stream(const Tensors& tensors) const {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined() && tensor.device() == stream_.where.device) {
        engine().memory().record_stream(tensor.storage().data_ptr(), stream_.engine_stream);
      }
    }
  }

  // Every range of steps that is launched as one costs an instantiation. So once a gate has been
  // closed, the ranges are always those between two gates, however many more are open.
  void launch_ready() {
    for (auto first = ready_.begin(); first != ready_.end();) {
      std::vector<std::shared_ptr<Kernels>> links;
      auto last = first;
      for (; last != ready_.end(); ++last) {
        if (was_interrupted_ && last->gates_passed != first->gates_passed) break;
        links.push_back(last->kernels);
      }
      std::lock_guard lock(program_->chains_mutex);
      auto& chain = program_->chains[{first->step, std::prev(last)->step}];
      if (!chain) chain = program_->capturer->new_chain();
      chain->launch(links, stream_.engine_stream);
      first = last;
    }
    ready_.clear();
    passed_.clear();
  }

  const std::shared_ptr<Program> program_;
  Stream& stream_;
  std::vector<Draw> draws_;

  size_t next_ = 0;
  size_t gates_passed_ = 0;
  bool was_interrupted_ = false;
  std::shared_ptr<Gate> stopped_at_;
  std::vector<Ready> ready_;
  // Keeps the tensors of groups alive until their kernels are launched.
  std::vector<std::shared_ptr<Piece>> passed_;
};

}  // namespace

Group::Group(std::shared_ptr<Piece> captured)
    : is_linkable(captured->kernels && captured->kernels->is_linkable()),
      piece_(std::move(captured)) {
  for (const auto& launch : piece_->launches) {
    expected.push_back({launch->name, launch->randomness != Randomness::kNone, launch->draw});
  }
}

std::shared_ptr<Piece> Group::current() const {
  std::lock_guard lock(mutex_);
  return piece_;
}

void Group::install(std::shared_ptr<Piece> replacement) {
  std::lock_guard lock(mutex_);
  piece_.swap(replacement);  // the old one may need the GIL to go, so not under the lock
}

Stream& replay(std::shared_ptr<Program> program) {
  Stream& stream = current_stream(program->device);
  TORCH_CHECK(!stream.recorder(),
              "NPUGraph.replay() is not permitted on a stream that is capturing or updating.");
  stream.run_in_turn(Replay(std::move(program), stream));
  return stream;
}

}  // namespace anynpu
