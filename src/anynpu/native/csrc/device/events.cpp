#include "device/events.h"

namespace anynpu {

void Event::record(Stream& stream) {
  if (mark_.use_count() != 1) mark_ = std::make_shared<Mark>(Mark{engine().new_event(timing_)});
  if (!stream.defers()) {
    mark_->reached = nullptr;
    mark_->engine_event->record(stream.engine_stream);
    return;
  }
  mark_->reached = std::make_shared<Gate>("an event", &stream);
  stream.enqueue([mark = mark_, &stream] {
    mark->engine_event->record(stream.engine_stream);
    mark->reached->open();
  });
}

void Event::block(Stream& stream) const {
  if (mark_->is_queued()) stream.hold_until(mark_->reached);
  auto block = [mark = mark_, &stream] { mark->engine_event->block(stream.engine_stream); };
  stream.defers() ? stream.enqueue(block) : block();
}

bool Event::query() const {
  return !mark_->is_queued() && mark_->engine_event->query();
}

void Event::synchronize() const {
  std::shared_ptr<Mark> mark = mark_;
  if (mark->reached) mark->reached->wait();
  run_blocking([&] { mark->engine_event->synchronize(); });
}

double Event::milliseconds_until(const Event& end) const {
  TORCH_CHECK(query() && end.query(),
              "Both events must be completed before calculating elapsed time.");
  return mark_->engine_event->milliseconds_until(*end.mark_->engine_event);
}

void wait_for_stream(Stream& waiter, Stream& stream) {
  if (&waiter != &stream) Event(/*timing=*/false, stream).block(waiter);
}

}  // namespace anynpu
