// Replaces the launches of a task group with the operators that are called in between.
#pragma once

#include "graphs/capture.h"

namespace anynpu {

ANYNPU_API void begin_update(Stream& stream, const GroupHandle& handle);
// If this throws, the update is closed and the group is as it was.
ANYNPU_API void end_update(Stream& stream);

}  // namespace anynpu
