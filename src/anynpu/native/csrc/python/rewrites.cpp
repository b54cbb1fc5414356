// What the super kernel reads of a graph, and how it writes the graph anew.
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>

#include "engines/cpu/functions.h"
#include "graphs/graph.h"
#include "python/objects.h"

// Its header would take as long to compile as the rest of this folder.
namespace torch::jit {
TORCH_PYTHON_API pybind11::object toPyObject(c10::IValue value);
}

namespace anynpu::python {
namespace {

// With an Ellipsis for each tensor.
py::object blank_argument(const c10::IValue& value) {
  if (value.isTensor()) return py::ellipsis();
  if (!value.isTensorList() && !value.isOptionalTensorList()) return torch::jit::toPyObject(value);
  py::list items;
  for (const c10::IValue& item : value.toListRef()) items.append(blank_argument(item));
  return items;
}

// An Operand for each npu tensor, and the host's tensors as they are.
py::list operands_of(const Launch& launch, const Tensors& tensors, size_t first) {
  py::list operands;
  for (const at::Tensor& tensor : tensors) {
    if (launch.were_on_npu[first++]) {
      operands.append(Operand(tensor, launch.task.device));
    } else {
      operands.append(tensor.defined() ? tensor.variable_data() : tensor);
    }
  }
  return operands;
}

Tensors with_blanks(const std::vector<std::optional<at::Tensor>>& given) {
  Tensors tensors;
  for (const auto& tensor : given) tensors.push_back(tensor.value_or(at::Tensor()));
  return tensors;
}

void bind_operand(py::module_& module) {
  auto of_metadata = [](auto get) {
    return [get](const Operand& operand) { return get(operand.metadata()); };
  };
  using Tensor = const at::Tensor&;
  py::class_<Operand>(module, "Operand")
      .def("tensor", &Operand::tensor)
      .def_property_readonly("transient",
                             [](const Operand& operand) { return uintptr_t(operand.transient()); })
      .def_property_readonly(
          "layout", of_metadata([](Tensor tensor) {
            py::handle dtype(reinterpret_cast<PyObject*>(torch::getTHPDtype(tensor.scalar_type())));
            return py::make_tuple(dtype, tensor.sizes().vec(), tensor.strides().vec(),
                                  tensor.storage_offset());
          }))
      .def_property_readonly("storage", of_metadata([](Tensor tensor) {
                               return std::pair(uintptr_t(tensor.storage().data()),
                                                tensor.storage().nbytes());
                             }))
      .def_property_readonly("is_plain", of_metadata([](Tensor tensor) {
                               return !tensor.is_conj() && !tensor.is_neg() &&
                                      !tensor._is_zerotensor() && !tensor.is_nested();
                             }));
}

void bind_launch(py::module_& module) {
  using Self = const Launch&;
  py::class_<Launch, std::shared_ptr<Launch>>(module, "Launch")
      .def_readonly("entry", &Launch::entry)
      .def_property_readonly("writes", [](Self self) { return self.task.writes; })
      .def_property_readonly("calls_host", [](Self self) { return self.task.calls_host; })
      .def_property_readonly("is_random",
                             [](Self self) { return self.task.randomness != Randomness::kNone; })
      .def_property_readonly("is_foreign", [](Self self) { return is_foreign(self.task); })
      .def("python_inputs",
           [](Self self) -> py::object {
             auto* run = self.task.run.target<PythonRun>();
             return run ? *run->inputs : py::list();
           })
      .def("inputs", [](Self self) { return operands_of(self, self.inputs, 0); })
      .def("outputs", [](Self self) { return operands_of(self, self.outputs, self.inputs.size()); })
      .def("arguments", [](Self self) -> py::object {
        if (!self.task.arguments) return py::none();
        py::list arguments;
        for (const c10::IValue& value : *self.task.arguments)
          arguments.append(blank_argument(value));
        return arguments;
      });
}

// pybind11 would convert the variant itself.
struct CapturedStep {
  Step step;
};

void bind_step(py::module_& module) {
  py::class_<CapturedStep>(module, "Step")
      .def_property_readonly("launches",
                             [](const CapturedStep& self) {
                               auto* piece = std::get_if<std::shared_ptr<Piece>>(&self.step);
                               return piece ? (*piece)->launches
                                            : std::vector<std::shared_ptr<Launch>>();
                             })
      .def_property_readonly("is_group",
                             [](const CapturedStep& self) {
                               return std::holds_alternative<std::shared_ptr<Group>>(self.step);
                             })
      .def("current_launches",
           [](const CapturedStep& self) {
             return std::get<std::shared_ptr<Group>>(self.step)->current()->launches;
           })
      .def_property_readonly("waits_for",
                             [](const CapturedStep& self) {
                               auto* wait = std::get_if<WaitStep>(&self.step);
                               return wait ? std::optional(wait->flag->id) : std::nullopt;
                             })
      .def_property_readonly("records", [](const CapturedStep& self) {
        auto* record = std::get_if<RecordStep>(&self.step);
        return record ? std::optional(record->flag->id) : std::nullopt;
      });
}

void bind_assumption(py::module_& module) {
  using Kind = BranchStep::Kind;
  using Self = std::shared_ptr<Assumption>;
  py::class_<Assumption, Self>(module, "Assumption")
      .def(py::init<>())
      .def("add",
           [](Assumption& self, const CapturedStep& step) {
             auto& group = std::get<std::shared_ptr<Group>>(step.step);
             return self.pieces.emplace_back(group, group->current()).second->launches;
           })
      .def("branch",
           [](Self self) {
             auto step = [&](Kind kind) { return CapturedStep{BranchStep{kind, self}}; };
             return py::make_tuple(step(Kind::kIf), step(Kind::kElse), step(Kind::kEnd));
           })
      .def_property_readonly("has_failed", [](Self self) { return self->has_failed.load(); });
}

}  // namespace

void bind_rewrites(py::module_& module) {
  bind_operand(module);
  bind_launch(module);
  bind_step(module);
  bind_assumption(module);
  module.def("is_number", [](const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number();
  });
  module.def("mark_scope", [](c10::Stream stream, std::optional<std::string> name, bool begins) {
    Stream& marked = stream_of(stream);
    if (marked.recorder() && marked.capture()) Capture::of(marked)->mark_scope(name, begins);
  });
  module.def("read_graph", [](const Graph& graph) {
    std::shared_ptr<Program> program = graph.program();
    TORCH_CHECK(program, "The NPUGraph has been reset.");
    std::shared_ptr<Schedule> schedule = program->schedule();
    expose_to_foreign_aliases(*schedule);
    py::list steps, markers;
    for (const Step& step : schedule->steps) steps.append(CapturedStep{step});
    for (auto& [name, begins, entry] : program->scope_markers) {
      markers.append(py::make_tuple(name, begins, entry));
    }
    return py::make_tuple(int(program->device), steps, markers);
  });

  using Given = std::vector<std::optional<at::Tensor>>;
  py::class_<Rewrite>(module, "Rewrite")
      .def("repeat",
           [](Rewrite& self, const Launch& launch, const Given& inputs,
              std::optional<Given> outputs) {
             return self.repeat(launch, with_blanks(inputs),
                                outputs ? std::optional(with_blanks(*outputs)) : std::nullopt);
           })
      .def("keep", [](Rewrite& self, const CapturedStep& kept) { self.keep(kept.step); })
      .def("commit",
           [](Rewrite& self, py::object on_failure) {
             if (on_failure.is_none()) return self.commit(nullptr);
             self.commit([call = shared(std::move(on_failure))] {
               py::gil_scoped_acquire gil;
               (*call)();
             });
           })
      .def("close", &Rewrite::close);
  module.def("submit_functions", &cpu::submit_functions);
}

}  // namespace anynpu::python
