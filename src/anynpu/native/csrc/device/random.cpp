#include "device/random.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include "device/streams.h"

namespace anynpu {
namespace {

// As in torch.cuda, offsets are multiples of 4.
constexpr uint64_t kOffsetStep = 4;

thread_local Draw* next_in_task = nullptr;

Draw advance(Draw& next) {
  return std::exchange(next, {next.seed, next.offset + kOffsetStep});
}

class NpuGenerator final : public c10::GeneratorImpl {
 public:
  NpuGenerator(c10::DeviceIndex index, std::shared_ptr<Draw> next)
      : GeneratorImpl({kNpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        next_(std::move(next)) {}

  Draw reserve() {
    std::lock_guard lock(mutex_);
    return advance(*next_);
  }

  void set_current_seed(uint64_t seed) override { *next_ = {seed, 0}; }
  uint64_t current_seed() const override { return next_->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "An npu generator's offset must be a multiple of ",
                kOffsetStep, ", but got ", offset);
    next_->offset = offset;
  }
  uint64_t get_offset() const override { return next_->offset; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase state = at::detail::empty_cpu({sizeof(Draw)}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), next_.get(), sizeof(Draw));
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(Draw), "An npu generator's state has ", sizeof(Draw),
                " bytes, but got ", state.numel());
    Draw draw;
    std::memcpy(&draw, state.data(), sizeof(Draw));
    set_offset(draw.offset);
    next_->seed = draw.seed;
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
  NpuGenerator* clone_impl() const override {
    return new NpuGenerator(device_.index(), std::make_shared<Draw>(*next_));
  }

  std::shared_ptr<Draw> next_;
};

at::Generator make_npu_generator(c10::DeviceIndex index) {
  return at::make_generator<NpuGenerator>(index,
                                          std::make_shared<Draw>(c10::default_rng_seed_val, 0));
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  // All of them at once: seeding must not fix the number of devices.
  static auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int i = 0; i < kMaxDevices; ++i) all->emplace_back(make_npu_generator(i)).seed();
    return all;
  }();
  return generators[checked_index(index)];
}

at::Generator new_generator(c10::DeviceIndex index) {
  return make_npu_generator(checked_index(index));
}

Draw reserve_draw(c10::DeviceIndex index, const std::optional<at::Generator>& generator) {
  bool named = generator && generator->defined();
  if (!named && next_in_task) return advance(*next_in_task);
  const at::Generator& source = named ? *generator : default_generator(index);
  return NpuGenerator::from(*source.unsafeGetGeneratorImpl()).reserve();
}

at::Generator engine_generator(c10::Device device, Draw draw) {
  at::Generator generator = engine().new_generator(device);
  engine().position(generator, draw);
  return generator;
}

RandomScope::RandomScope(c10::Device device, Draw draw, bool borrow_default)
    : next_inner_{c10::twang_mix64(c10::twang_mix64(draw.seed) + draw.offset), 0},
      next_outer_(next_in_task) {
  if (borrow_default) {
    static auto& mutex = *new std::recursive_mutex;
    loan_ = std::unique_lock(mutex, std::try_to_lock);
    if (!loan_) run_blocking([this] { loan_.lock(); });
    borrowed_ = engine().default_generator(device);
    std::lock_guard lock(borrowed_.mutex());
    state_before_loan_ = borrowed_.unsafeGetGeneratorImpl()->get_state();
    engine().position(borrowed_, draw);
  }
  next_in_task = &next_inner_;
}

RandomScope::~RandomScope() {
  next_in_task = next_outer_;
  if (!loan_) return;
  std::lock_guard lock(borrowed_.mutex());
  borrowed_.unsafeGetGeneratorImpl()->set_state(*state_before_loan_);
}

}  // namespace anynpu
