// Answers the core's calls with PyTorch's container. It is compiled into each package, as C++17,
// after the generated code that describes the model. See Note [Packages].
#pragma once

#include <anynpu/package/abi.h>
#include <anynpu/package/private_member.h>
#include <torch/csrc/inductor/aoti_runtime/model_container.h>

namespace anynpu_package {
namespace {

namespace aoti = torch::aot_inductor;

// The container's own run() waits for the device when all its models have work in flight, and
// queries an event that a capture may have taken. So the core shares out the models itself.
ANYNPU_PRIVATE_MEMBER(models_member, aoti::AOTInductorModelContainer::models_);
ANYNPU_PRIVATE_MEMBER(constants_member, aoti::AOTInductorModel::constants_map_);

// A handle points to the base, so the entry points that only ask questions stay PyTorch's.
struct Container : aoti::AOTInductorModelContainer {
  using AOTInductorModelContainer::AOTInductorModelContainer;

  static Container& at(void* handle) {
    return *static_cast<Container*>(static_cast<AOTInductorModelContainer*>(handle));
  }
  aoti::AOTInductorModel& model(size_t index = 0) { return *(this->*models_member())[index]; }

  AnynpuPackage* package = nullptr;
  int32_t npu_index = 0;
};

template <class Body>
const char* message_of(Body&& body) noexcept {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "an unknown exception";
  }
  return message.c_str();
}

const char* create(AnynpuPackage* package, int32_t npu_index, size_t runners, const char* device,
                   const char* kernel_folder, void** handle) {
  return message_of([&] {
    std::optional<std::string> folder;
    if (kernel_folder) folder = kernel_folder;
    auto* container = new Container(runners, device, folder);
    container->package = package;
    container->npu_index = npu_index;
    *handle = static_cast<aoti::AOTInductorModelContainer*>(container);
  });
}

void destroy(void* handle) {
  delete &Container::at(handle);
}

AnynpuPackage* package_of(void* handle) {
  return Container::at(handle).package;
}

const char* run(void* handle, size_t runner, AtenTensorHandle* inputs, AtenTensorHandle* outputs,
                void* stream, AOTIProxyExecutorHandle proxy) {
  return message_of([&] {
    Container::at(handle).model(runner).run_single_threaded(
        inputs, outputs, static_cast<aoti::DeviceStreamType>(stream), proxy);
  });
}

void describe_constant(void* handle, size_t index, AnynpuConstant* constant) {
  auto& model = Container::at(handle).model();
  bool is_parameter = model.constant_type(index) == aoti::ConstantType::Parameter;
  *constant = {model.constant_name(index),
               model.constant_original_fqn(index),
               kConstantPlaces[index],
               model.constant_dtype(index),
               int32_t(model.constant_ndim(index)),
               is_parameter && model.constant_data_size(index) > 0,
               model.constant_shape(index),
               model.constant_stride(index)};
}

const char* load_weights(void* handle, const uint8_t* blob, AtenTensorHandle* constants,
                         void** memory) {
#ifndef USE_MMAP_EXTERNAL
  if (blob) return "it was not compiled to have its weights in a blob";
#endif
  return message_of([&] {
    Container& container = Container::at(handle);
    aoti::AOTInductorModel& model = container.model();
    std::shared_ptr<aoti::ConstantMap> loaded = model.*constants_member();
    if (blob) {
      loaded = std::make_shared<aoti::ConstantMap>();
      model.update_constants_array(nullptr);
      model.update_constants_map(loaded);
      model.update_constants_from_blob(blob);
      *memory = new RAIIDataPtr(model.release_constant_blob());
    } else {
      // The container holds that memory, and frees it only as its inactive buffer.
      container.swap_constant_buffer();
      *memory = nullptr;
    }
    for (size_t index = 0; index < kConstantPlaces.size(); ++index) {
      auto found = loaded->find(model.constant_name(index));
      if (found != loaded->end()) constants[index] = found->second;
    }
  });
}

void free_weights(void* handle, void* memory) {
  if (!memory) Container::at(handle).free_inactive_constant_buffer();
  delete static_cast<RAIIDataPtr*>(memory);
}

const char* bind_constants(void* handle, const AtenTensorHandle* constants) {
  return message_of([&] {
    auto bound = std::make_shared<std::vector<aoti::ConstantHandle>>(kConstantPlaces.size());
    for (size_t index = 0; index < bound->size(); ++index) {
      if (constants[index]) (*bound)[index] = aoti::ConstantHandle(constants[index]);
    }
    for (auto& model : Container::at(handle).*models_member()) model->update_constants_array(bound);
  });
}

const char* fold(void* handle, AtenTensorHandle* constants, void* stream,
                 AOTIProxyExecutorHandle proxy) {
  return message_of([&] {
    aoti::AOTInductorModel& model = Container::at(handle).model();
    auto folded = model.run_const_fold(static_cast<aoti::DeviceStreamType>(stream), proxy);
    for (size_t index = 0; index < kConstantPlaces.size(); ++index) {
      auto found = folded.find(model.constant_name(index));
      if (found != folded.end()) constants[index] = found->second;
    }
  });
}

}  // namespace
}  // namespace anynpu_package

const AnynpuModel* AnynpuGetModel() {
  using namespace anynpu_package;
  static const AnynpuModel model{
      kStamp,
      kTraits,
      uint32_t(kInputs.size()),
      uint32_t(kOutputs.size()),
      uint32_t(kTwins.size()),
      uint32_t(kConstantPlaces.size()),
      kInputs.data(),
      kOutputs.data(),
      kTwins.data(),
      &anynpu_package::layouts,
      &anynpu_package::create,
      &anynpu_package::destroy,
      &anynpu_package::package_of,
      &anynpu_package::run,
      &anynpu_package::describe_constant,
      &anynpu_package::load_weights,
      &anynpu_package::free_weights,
      &anynpu_package::bind_constants,
      &anynpu_package::fold,
  };
  return &model;
}

#ifdef AOT_INDUCTOR_USE_CACHING_ALLOCATOR
// The linker's --wrap sends the container's allocation of its weights to one of these pairs.
#pragma GCC visibility push(hidden)
extern "C" {

void* __wrap_malloc(size_t bytes) {
  void* block = nullptr;
  aoti_torch_npu_caching_allocator_raw_alloc(std::max<size_t>(bytes, 1), &block);
  return block;
}

void __wrap_free(void* block) {
  aoti_torch_npu_caching_allocator_raw_delete(block);
}

AOTITorchError __wrap_aoti_torch_cuda_caching_allocator_raw_alloc(uint64_t bytes, void** block) {
  return aoti_torch_npu_caching_allocator_raw_alloc(bytes, block);
}

AOTITorchError __wrap_aoti_torch_cuda_caching_allocator_raw_delete(void* block) {
  return aoti_torch_npu_caching_allocator_raw_delete(block);
}

}  // extern "C"
#pragma GCC visibility pop
#endif
