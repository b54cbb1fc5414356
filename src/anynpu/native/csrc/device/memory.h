// Note [Backing]
// The DataPtr of an npu storage owns an engine storage over the same bytes. So a kernel's result
// becomes an npu tensor with no copy, and the engine's allocator sees its own pointers.
// An npu storage may also be foreign (DLPack, from_blob, copy-on-write) and have no backing.
#pragma once

#include <c10/core/Storage.h>

#include "device/streams.h"

namespace anynpu {

// A second storage, on the engine's `device`, over the bytes of `storage`. It keeps them alive.
c10::Storage borrow_storage(const c10::Storage& storage, c10::Device device);
// The engine storage behind an npu storage. A foreign one is borrowed.
ANYNPU_API c10::Storage engine_storage(const c10::Storage& storage);
// A new npu storage backed by `backing`.
ANYNPU_API c10::Storage npu_storage(c10::Storage backing, c10::DeviceIndex index);
// Points `storage`, and so every view of it, at what `backing` holds now.
void rebind(const c10::Storage& storage, c10::Storage backing);
// Keeps the contents, as far as they fit.
void resize_storage(const c10::Storage& storage, size_t bytes);

// Memory that a capture took from its pool. It tells apart tensors that had one address in turn.
struct Allocation {
  const std::weak_ptr<EnginePool> pool;
  const uint64_t capture;
  const c10::weak_intrusive_ptr<c10::StorageImpl> backing;
  // Set once something may use the address that is not among that capture's movable launches.
  std::atomic<bool> is_exposed = false;
};

// Null unless a capture allocated the bytes.
ANYNPU_API std::shared_ptr<Allocation> allocation_of(const c10::Storage& storage);
// The graph pool that the bytes are in, if a graph still uses it.
ANYNPU_API std::shared_ptr<EnginePool> graph_pool_of(const c10::Storage& storage);
// A storage over the same bytes that does not own them. It keeps their graph pool, if any.
ANYNPU_API c10::Storage weak_storage(const c10::Storage& storage, c10::Device device);
// The same, but it keeps nothing and exposes nothing.
c10::Storage bound_storage(const c10::Storage& storage, c10::Device device);
// An npu storage for bytes that are accounted for already, by another.
c10::Storage second_npu_storage(c10::Storage backing, c10::DeviceIndex index);

ANYNPU_API c10::DeviceAllocator& npu_allocator();
c10::Allocator& pinned_allocator();
bool is_pinned(const void* data);

void register_allocators();

}  // namespace anynpu
