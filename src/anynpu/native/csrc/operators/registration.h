// Each of these gives npu a set of kernels. They run once, in this order.
#pragma once

namespace anynpu {

// Allocation, views and other changes of metadata, which never reach an engine kernel.
void register_metadata_kernels();
void register_copy_kernel();
void register_attention_choice();
// The commonest operators, forwarded without boxing their arguments.
void register_unboxed_forwarders();
// Every operator of the engine that has no npu kernel by now.
void register_forwarders();
void register_autocast_kernels();

}  // namespace anynpu
