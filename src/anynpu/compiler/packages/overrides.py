"""The C++ names by which generated code selects an npu device and stream."""

from torch._inductor.codegen.common import DeviceOpOverrides


class NewNPUDeviceOpOverrides(DeviceOpOverrides):
    def cpp_aoti_device_guard(self) -> str:
        return "AOTINpuGuard"

    def cpp_aoti_stream_guard(self) -> str:
        return "AOTINpuStreamGuard"

    def aoti_get_stream(self) -> str:
        return "aoti_torch_get_current_npu_stream"

    def cpp_stream_type(self) -> str:
        return "aclrtStream"

    def cpp_kernel_type(self) -> str:
        return "void *"
