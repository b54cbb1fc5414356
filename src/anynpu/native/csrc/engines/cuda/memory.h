#pragma once

#include "engines/engine.h"

namespace anynpu::cuda {

EngineMemory& memory();

}  // namespace anynpu::cuda
