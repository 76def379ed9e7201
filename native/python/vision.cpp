// pintpot._native.VisionProgram
#include "ops/vision.h"

#include "python/arrays.h"

namespace pintpot {
namespace {

class PyVisionProgram : public VisionProgram, public WeightKeeper {
 public:
  PyVisionProgram(const std::string& instruction_set, int patches, int heads, int head_size,
                  int max_columns, int threads)
      : VisionProgram(find_kernels(instruction_set), patches, heads, head_size, max_columns,
                      threads),
        WeightKeeper(find_kernels(instruction_set)) {}
};

Activation activation_named(const std::string& name) {
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "gelu_erf") return Activation::kGeluErf;
  require(name == "none", "there is no such activation");
  return Activation::kNone;
}

using In = const Array<float>&;
using Out = const Buffer<float>&;

void layer_norm(PyVisionProgram& self, In x, nb::handle norm, Out out) {
  const auto weight = nb::cast<Array<float>>(norm.attr("weight"));
  const auto bias = nb::cast<Array<float>>(norm.attr("bias"));
  const float epsilon = nb::cast<float>(norm.attr("epsilon"));
  nb::gil_scoped_release release;
  self.layer_norm(view(x), view(weight), view(bias), epsilon, view(out));
}

void linear(PyVisionProgram& self, In x, const Weight& weight, In bias, const std::string& then,
            bool add, Out out) {
  self.linear(view(x), weight, view(bias), activation_named(then), add, view(out));
}

void attention(PyVisionProgram& self, In qkv, In cos_sin, Out out) {
  self.attention(view(qkv), view(cos_sin), view(out));
}

}  // namespace

void bind_vision(nb::module_& module) {
  const auto in = nb::arg();
  const auto out = nb::arg().noconvert();  // a converted copy would take the results
  nb::class_<PyVisionProgram>(module, "VisionProgram")
      .def(nb::init<const std::string&, int, int, int, int, int>())
      .def("weight", &WeightKeeper::weight)
      .def("scratch_bytes", &VisionProgram::scratch_bytes)
      .def("start", &VisionProgram::start)
      .def("layer_norm", layer_norm, in, in, out)
      .def("linear", linear, in, in, in, in, in, out, Unlocked())
      .def("attention", attention, in, in, out, Unlocked());
}

}  // namespace pintpot
