// The steps of a planned call that would each be a trip through PyTorch's parsers of arguments.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/inductor/inductor_ops.h>

#include "python/objects.h"

namespace anynpu::python {
namespace {

using Geometry = std::pair<std::vector<int64_t>, std::vector<int64_t>>;  // sizes and strides

const at::Tensor& tensor_of(py::handle value) {
  TORCH_CHECK_TYPE(is_tensor(value), "Expected a tensor, but got ", Py_TYPE(value.ptr())->tp_name);
  return THPVariable_Unpack(value.ptr());
}

int64_t integer_of(py::handle value) {
  int64_t number = PyLong_AsLongLong(value.ptr());
  if (number == -1 && PyErr_Occurred()) throw py::error_already_set();
  return number;
}

py::object lengths_up_to(int64_t most, py::handle given) {
  py::object lengths = owned(PySequence_Tuple(given.ptr()));
  for (PyObject* item : items_of(lengths)) {
    int overflow = 0;  // which gives -1
    int64_t length = PyLong_Check(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : -1;
    if (length < 0 || length > most) return py::none();
  }
  return lengths;
}

class Filler {
 public:
  using View = std::tuple<size_t, py::str, std::optional<Geometry>>;

  Filler(const py::dict& results, std::vector<View> views) : views_(std::move(views)) {
    for (auto [name, value] : results) {
      const at::Tensor& like = tensor_of(value);
      results_.push_back(
          {py::str(name), {like.sizes().vec(), like.strides().vec()}, like.options()});
    }
  }

  void fill(const py::list& fields, const py::dict& values) const {
    for (const Result& result : results_) {
      values[result.name] = owned(THPVariable_Wrap(result.allocate()));
    }
    for (const auto& [position, name, geometry] : views_) {
      py::object value = values[name];
      if (geometry) {
        value = owned(THPVariable_Wrap(torch::inductor::_reinterpret_tensor(
            tensor_of(value), geometry->first, geometry->second)));
      }
      fields[position] = value;
    }
  }

 private:
  struct Result {
    py::str name;
    Geometry geometry;
    at::TensorOptions options;

    at::Tensor allocate() const {
      py::gil_scoped_release released;
      return at::empty_strided(geometry.first, geometry.second, options);
    }
  };

  std::vector<Result> results_;
  std::vector<View> views_;
};

class Procedure {
 public:
  explicit Procedure(const std::string& name)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "")) {
    for (const auto& argument : op_.schema().arguments()) kinds_.push_back(argument.type()->kind());
  }

  void call(const py::tuple& arguments) const {
    TORCH_CHECK_TYPE(arguments.size() == kinds_.size(), op_.operator_name(), " takes ",
                     kinds_.size(), " arguments, but got ", arguments.size());
    c10::Stack stack;
    stack.reserve(kinds_.size());
    for (py::handle value : arguments) stack.push_back(boxed(value, kinds_[stack.size()]));
    py::gil_scoped_release released;
    op_.callBoxed(stack);
  }

 private:
  static c10::IValue boxed(py::handle value, c10::TypeKind kind) {
    switch (kind) {
      case c10::TypeKind::BoolType:
        return value.cast<bool>();
      case c10::TypeKind::IntType:
        return integer_of(value);
      case c10::TypeKind::FloatType:
        return value.cast<double>();
      case c10::TypeKind::ListType: {
        py::object sequence = owned(PySequence_Tuple(value.ptr()));
        c10::List<int64_t> numbers;
        numbers.reserve(Py_SIZE(sequence.ptr()));
        for (py::handle item : items_of(sequence)) numbers.push_back(integer_of(item));
        return numbers;
      }
      case c10::TypeKind::OptionalType:
        if (value.is_none()) return {};
        [[fallthrough]];
      default:
        return tensor_of(value);
    }
  }

  c10::OperatorHandle op_;
  std::vector<c10::TypeKind> kinds_;
};

}  // namespace

void bind_plans(py::module_& module) {
  module.def("lengths_up_to", &lengths_up_to);
  py::class_<Filler>(module, "Filler")
      .def(py::init<const py::dict&, std::vector<Filler::View>>())
      .def("fill", &Filler::fill);
  py::class_<Procedure>(module, "Procedure")
      .def(py::init<const std::string&>())
      .def("call", &Procedure::call);
}

}  // namespace anynpu::python
