#pragma once

namespace anynpu::cpu {

void register_kernels();

}  // namespace anynpu::cpu
