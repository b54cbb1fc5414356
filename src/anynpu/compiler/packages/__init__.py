"""AOTInductor packages for npu. native/include/anynpu/package/abi.h says how they work."""
