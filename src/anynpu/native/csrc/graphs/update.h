// Replaces the launches of a task group with the operators that are called in between.
#pragma once

#include "graphs/capture.h"

namespace anynpu {

ANYNPU_API void begin_update(Stream& stream, const GroupHandle& handle);
// If this throws, the update is closed and the group is as it was.
ANYNPU_API void end_update(Stream& stream);

// end_update in two halves, so that several groups can be replaced together or not at all.
struct Replacement {
  std::shared_ptr<Group> group;
  std::shared_ptr<Piece> piece;
};
ANYNPU_API Replacement stage_update(Stream& stream);
ANYNPU_API void install_update(Stream& stream, Replacement replacement);

// Closes the update and leaves the group as it was.
// Takes effect like a replacement, in the graph that `handle` belongs to.
ANYNPU_API void install_write(Stream& stream, const GroupHandle& handle, Write write);
ANYNPU_API void cancel_update(Stream& stream);

}  // namespace anynpu
