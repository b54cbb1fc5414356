#pragma once

#include "device/task.h"

namespace anynpu {

// Lends out a graph's output tensors, and takes them back when the graph is to overwrite them.
class ANYNPU_API Lease {
 public:
  explicit Lease(const Tensors& outputs);

  // New tensors over the outputs' memory. An earlier loan is evicted first.
  Tensors take();
  // Moves whatever the borrower still has to memory of its own, on the current stream.
  void evict();

 private:
  struct Lent {
    c10::Storage owner;
    c10::weak_intrusive_ptr<c10::StorageImpl> loan{c10::intrusive_ptr<c10::StorageImpl>()};
  };

  const Tensors outputs_;
  std::vector<Lent> storages_;
  std::vector<size_t> storage_of_output_;
};

}  // namespace anynpu
