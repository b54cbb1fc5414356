#pragma once

#include "operators/signature.h"

namespace anynpu {

// Asks the operator's meta kernel what it will return, allocates that on npu:`index`, and resizes
// its `out` arguments. Gives nothing if only running the operator can tell.
std::optional<c10::Stack> predict_results(const c10::OperatorHandle& op, const Signature& signature,
                                          const c10::Stack& arguments, c10::DeviceIndex index);

}  // namespace anynpu
