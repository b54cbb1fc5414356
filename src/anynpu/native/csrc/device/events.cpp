#include "device/events.h"

#include "device/failures.h"
#include "device/observer.h"

namespace anynpu {

std::shared_ptr<Event::Mark> Event::mark() const {
  std::lock_guard lock(mutex_);
  return mark_;
}

std::shared_ptr<Event::Mark> Event::uncaptured_mark() const {
  std::shared_ptr<Mark> point = mark();
  TORCH_CHECK(
      !point->captured || !point->captured->is_live(),
      "An event that was recorded in a capture cannot be queried or waited for by the host.");
  return point;
}

void Event::record(Stream& stream) {
  if (Observer* observer = Stream::observer()) observer->event_recorded(this, stream);
  std::shared_ptr<CapturedPoint> captured;
  if (stream.capture() && stream.recorder()) captured = stream.capture()->mark(stream);
  std::unique_lock lock(mutex_);
  if (mark_.use_count() != 1) mark_ = std::make_shared<Mark>(Mark{engine().new_event(timing_)});
  mark_->stream = &stream;
  mark_->captured = captured;
  mark_->reached = nullptr;
  if (captured) return;
  if (!stream.is_held()) {
    mark_->engine_event->record(stream.engine_stream);
    return;
  }
  mark_->reached = std::make_shared<Gate>("an event", &stream);
  auto record = [mark = mark_, &stream] {
    mark->engine_event->record(stream.engine_stream);
    mark->reached->open();
  };
  lock.unlock();
  stream.enqueue(std::move(record));
}

void Event::block(Stream& stream) const {
  if (Observer* observer = Stream::observer()) observer->stream_waited(this, stream);
  std::shared_ptr<Mark> point = mark();
  if (point->captured && point->captured->is_live()) return point->captured->block(stream);
  // A graph cannot depend on work outside it. That is the business of whoever replays it.
  if (point->captured || (stream.capture() && stream.recorder())) return;
  if (point->is_queued()) stream.hold_until(point->reached);
  auto block = [point, &stream] {
    point->engine_event->block(stream.engine_stream);
    spread_failures(*point->stream, stream);
  };
  stream.is_held() ? stream.enqueue(block) : block();
}

bool Event::query() const {
  std::shared_ptr<Mark> point = uncaptured_mark();
  bool is_over = (!point->reached || point->reached->poll()) && point->engine_event->query();
  report_failure(*point->stream, is_over);
  if (!is_over) return false;
  if (Observer* observer = Stream::observer()) observer->event_finished(this);
  return true;
}

void Event::synchronize() const {
  std::shared_ptr<Mark> point = uncaptured_mark();
  if (point->reached) point->reached->wait();
  run_blocking([&] { point->engine_event->synchronize(); });
  if (Observer* observer = Stream::observer()) observer->event_finished(this);
  report_failure(*point->stream, /*is_over=*/true);
}

double Event::milliseconds_until(const Event& end) const {
  TORCH_CHECK(query() && end.query(),
              "Both events must be completed before calculating elapsed time.");
  TORCH_CHECK(!mark()->captured && !end.mark()->captured,
              "Events that were recorded in a capture have no time.");
  return mark()->engine_event->milliseconds_until(*end.mark()->engine_event);
}

void wait_for_stream(Stream& waiter, Stream& stream) {
  if (&waiter != &stream) Event(/*timing=*/false, stream).block(waiter);
}

}  // namespace anynpu
