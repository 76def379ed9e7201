// pintpot._native.HostExperts
#include "ops/host_experts.h"

#include "python/arrays.h"

namespace pintpot {
namespace {

class PyHostExperts : public HostExperts, public WeightKeeper {
 public:
  PyHostExperts(const std::string& instruction_set, int max_rows, int used, int threads)
      : HostExperts(find_kernels(instruction_set), max_rows, used, threads),
        WeightKeeper(find_kernels(instruction_set)) {}

  void open(nb::handle staging) {
    start({keep<uint32_t>(staging, "flags"), keep<const float>(staging, "inputs"),
           keep<const int32_t>(staging, "choices"), keep<const float>(staging, "shares"),
           keep<const int32_t>(staging, "places"), keep<float>(staging, "results")});
  }

 private:
  // Never a converted copy, which the GPU would not see.
  template <class T>
  std::span<T> keep(nb::handle staging, const char* name) {
    Buffer<T> array;
    require(nb::try_cast(arrays_.emplace_back(staging.attr(name)), array, false),
            "a staging buffer has the wrong type, has gaps or is read-only");
    return view(array);
  }

  std::vector<nb::object> arrays_;
};

}  // namespace

void bind_host_experts(nb::module_& module) {
  nb::class_<PyHostExperts>(module, "HostExperts")
      .def(nb::init<const std::string&, int, int, int>())
      .def("weight", &WeightKeeper::weight)
      .def("add_layer", &HostExperts::add_layer)
      .def("scratch_bytes", &HostExperts::scratch_bytes)
      .def("start", &PyHostExperts::open)
      .def("preload", &WeightKeeper::preload)
      .def(
          "serve",
          [](PyHostExperts& self, int first, const std::vector<int>& rows, double timeout) {
            return self.serve(first, rows, timeout);
          },
          Unlocked());
}

}  // namespace pintpot
