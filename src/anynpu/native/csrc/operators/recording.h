#pragma once

#include "device/task.h"
#include "operators/signature.h"

namespace anynpu {

// Fills in the part of an operator's task that only graphs read. `blanks` are the call's arguments
// without their tensors.
void describe_for_graphs(Task& task, const c10::OperatorHandle& op, const Signature& signature,
                         const c10::Stack& blanks);

}  // namespace anynpu
