#include "device/failures.h"

#include <ATen/ops/from_blob.h>

#include <list>
#include <map>
#include <set>

#include "library.h"

namespace anynpu {

std::exception_ptr (*make_repeatable)(std::exception_ptr) = [](auto error) { return error; };

namespace {

using Submitters = std::set<std::weak_ptr<Submitter>, std::owner_less<>>;

struct Failure {
  std::exception_ptr error;
  // Who has yet to hear of it.
  Submitters submitters;
  std::set<const Stream*> streams;  // null stands for any
};

constexpr size_t kMostSlots = 4096;
constexpr int64_t kNoFault = -1;

struct SlotMemory {
  int64_t sink[2];  // for a kernel that must write somewhere
  volatile int64_t value;
  volatile int64_t limit;
};

struct Slot {
  std::weak_ptr<Submitter> submitter;
  SlotMemory* memory;
  uint64_t turn;  // of the last launch that asked for it
};

// Threads wait for this with the GIL, so no exception is destroyed under it.
std::mutex failures_mutex;
auto& failures = *new std::list<Failure>;
std::atomic<bool> has_failures = false;
auto& all_submitters = *new Submitters;
auto& slots_by_message = *new std::unordered_map<std::string, std::vector<Slot>>;
SlotMemory* slot_memory = nullptr;
std::atomic<size_t> slots_in_use = 0;
uint64_t turns = 0;

thread_local std::shared_ptr<Submitter> acting_for;

void forget_ended(Submitters& submitters) {
  std::erase_if(submitters, [](const auto& each) { return each.expired(); });
}

std::string fault_text(std::string message, int64_t value, int64_t limit) {
  for (auto [field, number] : {std::pair("{value}", value), std::pair("{limit}", limit)}) {
    for (size_t at; (at = message.find(field)) != std::string::npos;) {
      message.replace(at, std::strlen(field), std::to_string(number));
    }
  }
  return message;
}

bool has_faults() {
  size_t count = slots_in_use.load(std::memory_order_acquire);
  while (count && slot_memory[count - 1].limit == kNoFault) --count;
  return count;
}

void collect_fault(const std::string& message, const Slot& slot) {
  SlotMemory& memory = *slot.memory;
  c10::Error error({__func__, __FILE__, __LINE__}, fault_text(message, memory.value, memory.limit));
  memory.limit = kNoFault;
  Failure& failure = failures.emplace_back(Failure{std::make_exception_ptr(error)});
  failure.streams.insert(nullptr);
  if (slot.submitter.lock() != replayers()) return void(failure.submitters.insert(slot.submitter));
  for (const auto& each : all_submitters) {
    if (auto thread = each.lock(); thread && thread->replaying_on) failure.submitters.insert(each);
  }
}

// In the order of their launches, since only the first is raised.
void collect_faults() {
  std::map<uint64_t, std::pair<const std::string*, const Slot*>> by_turn;
  for (const auto& [message, slots] : slots_by_message) {
    for (const Slot& slot : slots) {
      if (slot.memory->limit != kNoFault) by_turn[slot.turn] = {&message, &slot};
    }
  }
  for (const auto& [turn, fault] : by_turn) collect_fault(*fault.first, *fault.second);
}

SlotMemory& slot_for(const std::string& message) {
  const std::shared_ptr<Submitter>& caller = submitter();
  std::lock_guard lock(failures_mutex);
  std::vector<Slot>& slots = slots_by_message[message];
  for (Slot& slot : slots) {
    if (slot.submitter.lock() != caller) continue;
    slot.turn = ++turns;
    return *slot.memory;
  }
  for (Slot& slot : slots) {
    if (!slot.submitter.expired()) continue;
    slot.submitter = caller;
    slot.turn = ++turns;
    return *slot.memory;
  }
  TORCH_CHECK(slots_in_use < kMostSlots, "All ", kMostSlots, " slots for faults are in use. Each ",
              "message takes one for each thread, and the last was: ", message);
  if (!slot_memory) {
    slot_memory = static_cast<SlotMemory*>(
        engine().memory().allocate_mapped(kMostSlots * sizeof(SlotMemory)));
  }
  SlotMemory& memory = slot_memory[slots_in_use];
  memory.limit = kNoFault;
  slots.push_back({caller, &memory, ++turns});
  ++slots_in_use;
  return memory;
}

at::Tensor words_at(volatile int64_t* first, c10::IntArrayRef sizes, c10::Device device) {
  return at::for_blob(const_cast<int64_t*>(first), sizes)
      .options(at::TensorOptions(device).dtype(at::kLong))
      .target_device(device)
      .make_tensor();
}

// `finding` holds whether there is a fault, the value and the limit.
void report_fault(const at::Tensor& finding, std::string message) {
  TORCH_CHECK(finding.dtype() == at::kLong && finding.dim() == 1 && finding.size(0) == 3,
              "report_fault takes three int64, but got ", finding.toString(), finding.sizes());
  if (finding.is_cpu()) {
    auto words = finding.accessor<const int64_t, 1>();
    TORCH_CHECK(!words[0], fault_text(message, words[1], words[2]));
    return;
  }
  words_at(slot_for(message).sink, {2, 2}, finding.device())
      .index_copy_(0, finding.narrow(0, 0, 1), finding.narrow(0, 1, 2).unsqueeze(0));
}

void report_nothing(const at::Tensor&, std::string) {}

}  // namespace

const std::shared_ptr<Submitter>& submitter() {
  if (!acting_for) {
    acting_for = std::make_shared<Submitter>();
    std::lock_guard lock(failures_mutex);
    forget_ended(all_submitters);
    all_submitters.insert(acting_for);
  }
  return acting_for;
}

const std::shared_ptr<Submitter>& replayers() {
  static auto& all = *new std::shared_ptr<Submitter>(new Submitter);
  return all;
}

ActingFor::ActingFor(std::shared_ptr<Submitter> other)
    : previous_(std::exchange(acting_for, std::move(other))) {}

ActingFor::~ActingFor() {
  acting_for = std::move(previous_);
}

void defer_failure(std::exception_ptr error, const Stream& stream) {
  error = make_repeatable(error);
  const std::shared_ptr<Submitter>& caller = submitter();
  std::lock_guard lock(failures_mutex);
  has_failures = true;
  // A thread hears only of its first, of which the others may well be consequences.
  for (Failure& earlier : failures) {
    if (earlier.submitters.contains(caller)) return void(earlier.streams.insert(&stream));
  }
  failures.push_back({error, Submitters{caller}, {&stream}});
}

void spread_failures(const Stream& stream, const Stream& waiter) {
  if (C10_LIKELY(!has_failures)) return;
  std::lock_guard lock(failures_mutex);
  for (Failure& failure : failures) {
    if (failure.streams.contains(&stream)) failure.streams.insert(&waiter);
  }
}

void report_failure(const Stream& stream, bool is_over) {
  if (C10_LIKELY(!(is_over && has_faults()) && !has_failures) || Stream::in_task()) return;
  const std::shared_ptr<Submitter>& caller = submitter();
  std::exception_ptr first;
  std::list<Failure> settled;
  {
    std::lock_guard lock(failures_mutex);
    has_failures = true;  // before a slot is cleared, or another wait could miss both
    if (is_over) collect_faults();
    for (auto next = failures.begin(); next != failures.end();) {
      auto failure = next++;
      auto& [error, submitters, streams] = *failure;
      if (submitters.erase(caller) || streams.contains(&stream) || streams.contains(nullptr)) {
        if (!first) first = error;
        streams.clear();
      }
      forget_ended(submitters);
      if (submitters.empty() && streams.empty()) settled.splice(settled.end(), failures, failure);
    }
    has_failures = !failures.empty();
  }
  if (first) std::rethrow_exception(first);
}

void conclude_wait(const Stream& stream) {
  report_failure(stream, /*is_over=*/true);
  if (acting_for && acting_for->replaying_on == &stream && !Stream::in_task()) {
    acting_for->replaying_on = nullptr;
  }
}

volatile int64_t* fault_address(const std::string& message) {
  return &slot_for(message).value;
}

at::Tensor fault_slot(const std::string& message, c10::Device device) {
  return words_at(fault_address(message), {2}, device);
}

void register_fault_operator() {
  static auto& library = *new torch::Library(torch::Library::FRAGMENT, "anynpu", {}, "anynpu", 0);
  library.def("report_fault(Tensor finding, str message) -> ()", {at::Tag::pt2_compliant_tag});
  auto key = c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, engine().backend);
  library.impl("report_fault", torch::dispatch(key, TORCH_FN(report_fault)));
  library.impl("report_fault", torch::dispatch(c10::DispatchKey::Meta, TORCH_FN(report_nothing)));
}

}  // namespace anynpu
