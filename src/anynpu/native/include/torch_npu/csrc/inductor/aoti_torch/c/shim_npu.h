// Newer releases of torch_npu declare the guards and streams here. shim.h has them for both.
#pragma once

#include <torch_npu/csrc/inductor/aoti_torch/c/shim.h>
