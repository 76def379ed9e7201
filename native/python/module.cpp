// pintpot._native. _native.pyi has its signatures.
#include "ops/fused_moe.h"
#include "python/arrays.h"
#include "runtime/roofline.h"

using namespace pintpot;

NB_MODULE(_native, module) {
  // A daemon thread may still hold a program when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("SHORT_SPAN") = kShortSpan;
  nb::class_<Value>(module, "Value");
  nb::class_<Weight>(module, "Weight");
  nb::class_<FeedForward>(module, "FeedForward")
      .def("__init__", [](FeedForward* self, Weight gate, Weight up, Weight down, nb::handle glu) {
        new (self) FeedForward{gate, up, down, to_glu(glu)};
      });
  bind_program(module);
  bind_host_experts(module);
  bind_quantize(module);
  bind_sampling(module);
  bind_vision(module);
  bind_weights(module);
  bind_bus_errors(module);

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("read_bandwidth", [](int threads, size_t bytes, int rounds) {
    nb::gil_scoped_release release;
    return read_bandwidth(*usable_kernels().front(), threads, bytes, rounds);
  });
  module.def("multiply_rate", [](int threads, int rounds) {
    nb::gil_scoped_release release;
    return multiply_rate(*usable_kernels().front(), threads, rounds);
  });
}
