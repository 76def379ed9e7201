// What the bindings share: views of Python's arrays, and the weights that lie in them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ops/weight.h"
#include "runtime/dispatch.h"
#include "runtime/fork_safe.h"
#include "runtime/preloader.h"

namespace pintpot {

namespace nb = nanobind;

template <class T>
using Buffer = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
template <class T>
using Array = Buffer<const T>;
using Stack = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::span<T> view(const Buffer<T>& array) {
  return {array.data(), array.size()};
}

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

inline Glu to_glu(nb::handle glu) {
  return {field<float>(glu, "slope"), field<float>(glu, "cubic"), field<float>(glu, "limit"),
          field<float>(glu, "offset")};
}

// Makes weights, and keeps their arrays alive.
class WeightKeeper {
 public:
  explicit WeightKeeper(const Kernels& kernels) : kernels_(kernels) {}

  Weight weight(const std::string& type, const Stack& data, const Array<int8_t>& codebook) {
    const bool rows_touch = data.shape(1) == 1 || data.stride(1) == int64_t(data.shape(2));
    require(data.stride(2) == 1 && rows_touch && data.stride(0) >= 0, "a matrix is not contiguous");
    kept_.emplace_back(data, codebook);
    return Weight(find_weight_type(kernels_, type), data.data(), data.shape(0), data.stride(0),
                  data.shape(1), data.shape(2), view(codebook));
  }

  void preload() {
    std::vector<std::span<const uint8_t>> ranges;
    for (const auto& [data, codebook] : kept_) {
      ranges.emplace_back(data.data(),
                          (data.shape(0) - 1) * data.stride(0) + data.shape(1) * data.shape(2));
    }
    preloader_.reset(new Preloader(std::move(ranges)));
  }

 private:
  const Kernels& kernels_;
  std::vector<std::pair<Stack, Array<int8_t>>> kept_;
  ForkSafePtr<Preloader> preloader_;  // last, so that it stops before the arrays go
};

void bind_program(nb::module_& module);
void bind_host_experts(nb::module_& module);
void bind_quantize(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_vision(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_bus_errors(nb::module_& module);

}  // namespace pintpot
