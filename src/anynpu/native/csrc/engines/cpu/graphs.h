#pragma once

#include "engines/cpu/pool.h"
#include "engines/graphs.h"

namespace anynpu::cpu {

std::shared_ptr<EnginePool> new_graph_pool(Pool& source);

}  // namespace anynpu::cpu
