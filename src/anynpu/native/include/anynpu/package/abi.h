// Note [Packages]
// A package's library holds a model that Inductor built for the engine. Its entry points take the
// npu guards and call the functions below, and the core calls back through an AnynpuModel. So all
// that concerns streams, graphs and checks is in the core, where a later release can improve it.
//
// This header is format 1. Stored packages are compiled against it, so nothing in it may change. A
// later format appends fields or functions. Programs have no use for it.
#pragma once

#include <torch/csrc/inductor/aoti_runtime/interface.h>

#define ANYNPU_PACKAGE_API __attribute__((visibility("default")))

extern "C" {

struct AnynpuPackage;

enum AnynpuPlace : int32_t { kAnynpuNone = 0, kAnynpuOnNpu = 1, kAnynpuOnHost = 2 };

// An input or output.
struct AnynpuArgument {
  AnynpuPlace place;
  int32_t dtype;
  int32_t dims;
  int32_t is_written;
};

// An operator that the model calls by `name` with engine tensors, and that must get npu tensors.
struct AnynpuTwin {
  const char* name;
  const char* original;  // such as "aten::randint.low"
  const char* places;    // for each tensor and device among the arguments: 'n'pu or 'h'ost
};

struct AnynpuConstant {
  const char* name;
  const char* fqn;
  AnynpuPlace place;  // none if it is folded from others
  int32_t dtype;
  int32_t dims;
  int32_t is_parameter;
  const int64_t* sizes;
  const int64_t* strides;
};

enum AnynpuTrait : uint32_t {
  kAnynpuPredictsOutputs = 1,  // `layouts` covers the outputs, which are all on npu
  kAnynpuActsOnHost = 2,
  kAnynpuFoldsConstants = 4,
  kAnynpuDrawsFromTwins = 8,
  kAnynpuDrawsFromEngine = 16,
};

// All tensors, devices and streams here are the engine's. No function throws: one that can fail
// returns null, or a message that lasts until the thread's next call.
struct AnynpuModel {
  // The text of the library's section ".anynpu": lines of format=, engine= and torch=.
  const char* stamp;
  uint32_t traits;
  uint32_t input_count, output_count, twin_count, constant_count;
  const AnynpuArgument* inputs;
  const AnynpuArgument* outputs;
  const AnynpuTwin* twins;

  // From the sizes and then the strides of each input, writes those that the model expects of its
  // inputs, followed by those of its outputs.
  const char* (*layouts)(const int64_t* given, int64_t* expected);

  const char* (*create)(AnynpuPackage* package, int32_t npu_index, size_t runners,
                        const char* device, const char* kernel_folder, void** container);
  void (*destroy)(void* container);
  AnynpuPackage* (*package_of)(void* container);
  // Steals the inputs. A runner takes one call at a time.
  const char* (*run)(void* container, size_t runner, AtenTensorHandle* inputs,
                     AtenTensorHandle* outputs, void* stream, AOTIProxyExecutorHandle proxy);

  void (*describe_constant)(void* container, size_t index, AnynpuConstant* constant);
  // Each `constants` has a slot for every constant, which is null if it has no value.
  // Lends the weights from a blob, or if that is null and only once, those in the library. Their
  // `memory` lasts until it is freed, which any thread may do at any time.
  const char* (*load_weights)(void* container, const uint8_t* blob, AtenTensorHandle* constants,
                              void** memory);
  void (*free_weights)(void* container, void* memory);
  // Every runner borrows these until the next call.
  const char* (*bind_constants)(void* container, const AtenTensorHandle* constants);
  // Gives the constants that are folded from the bound ones.
  const char* (*fold)(void* container, AtenTensorHandle* constants, void* stream,
                      AOTIProxyExecutorHandle proxy);
};

// The one function that a package exports beside PyTorch's.
ANYNPU_PACKAGE_API const AnynpuModel* AnynpuGetModel();

enum AnynpuUpdateOption : uint32_t {
  kAnynpuInactive = 1,
  kAnynpuFullUpdate = 2,
  kAnynpuUserManaged = 4,
  kAnynpuFromHost = 8,
};

// The core's side. Tensors here are on npu or the host, and work goes to the current stream of the
// package's device. After a failure, anynpu_package_error has the thread's message.
ANYNPU_PACKAGE_API const char* anynpu_package_error();
ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_fail(const char* message);

ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_create(const AnynpuModel* model, size_t runners,
                                                          const char* device,
                                                          const char* kernel_folder,
                                                          void** container);
ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_delete(AnynpuPackage* package);
// Steals the inputs.
ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_run(AnynpuPackage* package,
                                                       AtenTensorHandle* inputs, size_t input_count,
                                                       AtenTensorHandle* outputs,
                                                       size_t output_count,
                                                       AOTIProxyExecutorHandle proxy);
// Lends the constants by their original names, until they are next asked for or changed.
ANYNPU_PACKAGE_API AOTIRuntimeError
anynpu_package_constants(AnynpuPackage* package, bool inactive,
                         const AOTInductorConstantMapEntry** entries, size_t* count);
ANYNPU_PACKAGE_API AOTIRuntimeError
anynpu_package_update(AnynpuPackage* package, const AOTInductorConstantMapEntry* entries,
                      size_t count, uint32_t options);
ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_load_blob(AnynpuPackage* package,
                                                             const uint8_t* blob);
ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_fold(AnynpuPackage* package, bool inactive,
                                                        AOTIProxyExecutorHandle proxy);
ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_swap(AnynpuPackage* package);
ANYNPU_PACKAGE_API AOTIRuntimeError anynpu_package_free_inactive(AnynpuPackage* package);

}  // extern "C"
