#include "device/random.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "device/recorder.h"

namespace anynpu {
namespace {

thread_local RandomScope* current_scope = nullptr;

void refuse_in_capture(c10::DeviceIndex index, const char* what) {
  TORCH_CHECK(!current_capture(index), what, " is not permitted during stream capture.");
}

void check_offset(uint64_t offset) {
  TORCH_CHECK(offset % kOffsetStep == 0, "An npu generator's offset must be a multiple of ",
              kOffsetStep, ", but got ", offset);
}

class NpuGenerator final : public c10::GeneratorImpl {
 public:
  NpuGenerator(c10::DeviceIndex index, std::shared_ptr<Draw> next)
      : GeneratorImpl({kNpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        next_(std::move(next)) {}

  const std::shared_ptr<Draw>& state() const { return next_; }

  void set_current_seed(uint64_t seed) override {
    check_seed(seed);
    if (!current_capture(device_.index())) *next_ = {seed, 0};
  }
  uint64_t current_seed() const override { return next_->seed; }
  uint64_t seed() override {
    refuse_in_capture(device_.index(), "Generator.seed");
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  void set_offset(uint64_t offset) override {
    refuse_in_capture(device_.index(), "Generator.set_offset");
    check_offset(offset);
    next_->offset = offset;
  }
  uint64_t get_offset() const override {
    refuse_in_capture(device_.index(), "Generator.get_offset");
    return next_->offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase state = at::detail::empty_cpu({sizeof(Draw)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), &position(), sizeof(Draw));
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(Draw), "An npu generator's state has ", sizeof(Draw),
                " bytes, but got ", state.numel());
    Draw draw;
    std::memcpy(&draw, state.data(), sizeof(Draw));
    check_offset(draw.offset);
    check_seed(draw.seed);
    position() = draw;
  }

  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<NpuGenerator>(device_.index(), next_);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    next_ = from(*other).next_;
  }

  static NpuGenerator& from(c10::GeneratorImpl& generator) {
    TORCH_CHECK(generator.device().type() == kNpu,
                "Expected a 'npu' device type for generator but found '", generator.device().type(),
                "'");
    return static_cast<NpuGenerator&>(generator);
  }

 private:
  Draw& position() const {
    CaptureRecorder* capture = current_capture(device_.index());
    return capture ? capture->position_of(next_) : *next_;
  }

  void check_seed(uint64_t seed) const {
    TORCH_CHECK(seed == next_->seed || !current_capture(device_.index()),
                "NPUGeneratorImpl::set_current_seed can be called during stream capture only if "
                "new seed is the same as the original seed.");
  }

  NpuGenerator* clone_impl() const override {
    refuse_in_capture(device_.index(), "Cloning a generator");
    return new NpuGenerator(device_.index(), std::make_shared<Draw>(*next_));
  }

  std::shared_ptr<Draw> next_;
};

at::Generator make_npu_generator(c10::DeviceIndex index, uint64_t seed) {
  return at::make_generator<NpuGenerator>(index, std::make_shared<Draw>(seed, 0));
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  // All of them at once: seeding must not fix the number of devices.
  static auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < kMaxDevices; ++i) {
      all->push_back(make_npu_generator(i, c10::detail::getNonDeterministicRandom()));
    }
    return all;
  }();
  return generators[checked_index(index)];
}

at::Generator new_generator(c10::DeviceIndex index) {
  refuse_in_capture(checked_index(index), "Creating a generator");
  return make_npu_generator(checked_index(index), c10::default_rng_seed_val);
}

std::shared_ptr<Draw> state_of(c10::DeviceIndex index,
                               const std::optional<at::Generator>& generator) {
  bool named = generator && generator->defined();
  const at::Generator& source = named ? *generator : default_generator(index);
  return NpuGenerator::from(*source.unsafeGetGeneratorImpl()).state();
}

Draw reserve_draws(Draw& state, uint64_t advance) {
  // Generators may share a state, so their own locks do not cover it.
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  return std::exchange(state, {state.seed, state.offset + advance});
}

Draw reserve_draw(c10::DeviceIndex index, const std::optional<at::Generator>& generator) {
  bool named = generator && generator->defined();
  if (!named && current_scope) return reserve_draws(current_scope->next_inner_, kOffsetStep);
  return reserve_draws(*state_of(index, generator), kOffsetStep);
}

at::Generator engine_generator(c10::Device device, Draw draw) {
  at::Generator generator = engine().new_generator(device);
  engine().position(generator, draw);
  return generator;
}

RandomScope::RandomScope(c10::Device device, Draw draw, Randomness randomness)
    : outer_(current_scope),
      next_inner_{c10::twang_mix64(c10::twang_mix64(draw.seed) + draw.offset), 0} {
  if (randomness == Randomness::kOwnGenerator) generator_ = engine_generator(device, draw);
  if (randomness == Randomness::kEngineDefault) {
    borrow_default(device);
    std::lock_guard lock(generator_.mutex());
    values_before_loan_ = generator_.unsafeGetGeneratorImpl()->get_state();
    engine().position(generator_, draw);
  }
  current_scope = this;
}

RandomScope::RandomScope(at::Generator captured, Randomness randomness)
    : outer_(current_scope), generator_(captured) {
  if (randomness != Randomness::kOwnGenerator) {
    borrow_default(captured.device());
    std::lock_guard lock(generator_.mutex());
    state_before_loan_ = generator_.graphsafe_get_state();
    generator_.graphsafe_set_state(captured);
  }
  current_scope = this;
}

void RandomScope::borrow_default(c10::Device device) {
  static auto& mutex = *new std::recursive_mutex;
  loan_ = lock_patiently(mutex);
  generator_ = engine().default_generator(device);
}

RandomScope::~RandomScope() {
  current_scope = outer_;
  if (!loan_) return;
  std::lock_guard lock(generator_.mutex());
  if (values_before_loan_) {
    generator_.unsafeGetGeneratorImpl()->set_state(*values_before_loan_);
  } else {
    generator_.graphsafe_set_state(state_before_loan_);
  }
}

const at::Generator& RandomScope::generator() {
  return current_scope->generator_;
}

bool RandomScope::default_is_borrowed() {
  return current_scope && current_scope->loan_;
}

}  // namespace anynpu
