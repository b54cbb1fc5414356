#pragma once

namespace anynpu::cuda {

void register_kernels();

}  // namespace anynpu::cuda
