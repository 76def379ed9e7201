// pintpot._native: turns Python's arrays and layer descriptions into their native twins.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ops/recorder.h"
#include "runtime/bandwidth.h"
#include "runtime/dispatch.h"
#include "runtime/preloader.h"

namespace nb = nanobind;
using namespace pintpot;

namespace {

template <class T>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
using Stack = nb::ndarray<const uint8_t, nb::ndim<3>, nb::device::cpu>;

template <class T>
std::span<const T> view(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

template <class T>
std::vector<T> copy_of(nb::handle object, const char* name) {
  const auto array = field<Array<T>>(object, name);
  return {array.data(), array.data() + array.size()};
}

Norm to_norm(nb::handle norm) {
  return {copy_of<float>(norm, "weight"), field<float>(norm, "epsilon")};
}

std::optional<Norm> to_optional_norm(nb::handle norm) {
  return norm.is_none() ? std::nullopt : std::optional(to_norm(norm));
}

// A program, with the arrays that its weights lie in.
class PyProgram : public Recorder {
 public:
  PyProgram(const std::string& instruction_set, nb::handle capacity, int threads)
      : Recorder(find_kernels(instruction_set),
                 {field<int>(capacity, "pages"), field<int>(capacity, "slots"),
                  field<int>(capacity, "step_tokens"), field<int>(capacity, "step_spans"),
                  field<int>(capacity, "step_outputs"), threads}),
        key_codec_(find_codec(kernels(), field<std::string>(capacity, "key_codec"))),
        value_codec_(find_codec(kernels(), field<std::string>(capacity, "value_codec"))) {}

  Weight weight(const std::string& type, const Stack& data, const Array<int8_t>& codebook) {
    const bool rows_touch = data.shape(1) == 1 || data.stride(1) == int64_t(data.shape(2));
    require(data.stride(2) == 1 && rows_touch && data.stride(0) >= 0, "a matrix is not contiguous");
    kept_.emplace_back(data, codebook);
    return Weight(find_weight_type(kernels(), type), data.data(), data.shape(0), data.stride(0),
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

  Attention to_attention(nb::handle layer) const {
    const nb::object rope = layer.attr("rope");
    return {field<int>(layer, "heads"),
            field<int>(layer, "kv_heads"),
            field<int>(layer, "head_size"),
            {copy_of<float>(rope, "frequencies"), copy_of<int32_t>(rope, "axes"),
             field<bool>(rope, "adjacent")},
            to_optional_norm(layer.attr("query_norm")),
            to_optional_norm(layer.attr("key_norm")),
            field<bool>(layer, "gated"),
            &key_codec_,
            &value_codec_};
  }

 private:
  const CodecKernels &key_codec_, &value_codec_;
  std::vector<std::pair<Stack, Array<int8_t>>> kept_;
  ProcessBound<Preloader> preloader_;  // last, so that it stops before the arrays go
};

DeltaNet to_delta_net(nb::handle layer) {
  return {field<int>(layer, "key_heads"),
          field<int>(layer, "head_size"),
          copy_of<int32_t>(layer, "key_head_of"),
          copy_of<float>(layer, "convolution"),
          copy_of<float>(layer, "decay_rate"),
          copy_of<float>(layer, "decay_bias"),
          to_norm(layer.attr("norm"))};
}

std::vector<int> run(PyProgram& program, const std::vector<nb::object>& given) {
  // A cast may make a converted copy, which has to outlive the step.
  std::vector<Array<int32_t>> integers;
  std::vector<Array<float>> floats;
  auto keep = []<class T>(std::vector<Array<T>>& kept, nb::handle span, const char* name) {
    if (span.attr(name).is_none()) return std::span<const T>();
    return view(kept.emplace_back(field<Array<T>>(span, name)));
  };
  std::vector<Span> spans;
  for (nb::handle span : given) {
    spans.push_back({keep(integers, span, "tokens"), keep(integers, span, "pages"),
                     keep(integers, span, "positions"), keep(floats, span, "embeddings"),
                     field<int>(span, "start"), field<int>(span, "slot"),
                     field<int>(span, "outputs")});
  }
  nb::gil_scoped_release release;
  return program.run(std::move(spans));
}

void bind_recording(nb::class_<PyProgram>& program) {
  constexpr auto kOwned = nb::rv_policy::reference_internal;
  program.def("weight", &PyProgram::weight)
      .def("embed", &Recorder::embed, kOwned)
      .def(
          "norm",
          [](PyProgram& self, const Value& x, nb::handle norm) {
            return &self.norm(x, to_norm(norm));
          },
          kOwned)
      .def("project", &Recorder::project, kOwned)
      .def("add_projection", &Recorder::add_projection)
      .def("swiglu", &Recorder::swiglu, kOwned)
      .def(
          "attend",
          [](PyProgram& self, const Value& queries, const Value& keys, const Value& values,
             nb::handle layer) {
            return &self.attend(queries, keys, values, self.to_attention(layer));
          },
          kOwned)
      .def(
          "delta_net",
          [](PyProgram& self, const Value& qkv, const Value& gate, const Value& alpha,
             const Value& beta, nb::handle layer) {
            return &self.delta_net(qkv, gate, alpha, beta, to_delta_net(layer));
          },
          kOwned)
      .def("add_experts", &Recorder::add_experts)
      .def("outputs", &Recorder::outputs, kOwned)
      .def("finish", [](PyProgram& self, const Value& logits) {
        const Footprint footprint = self.finish(logits);
        return std::tuple(footprint.page_bytes, footprint.slot_bytes, footprint.scratch_bytes);
      });
}

void bind_running(nb::class_<PyProgram>& program) {
  const nb::call_guard<nb::gil_scoped_release> kUnlocked;
  program
      .def(
          "start",
          [](PyProgram& self) {
            self.start();
            const size_t rows = self.capacity().step_outputs, width = self.logits().width;
            return nb::ndarray<nb::numpy, float>(self.logits().data, {rows, width});
          },
          nb::rv_policy::reference_internal)
      .def("preload", &PyProgram::preload)
      .def("run", run)
      .def("copy_page", &Program::copy_page, kUnlocked)
      .def("copy_slot", &Program::copy_slot, kUnlocked)
      .def("rewind", &Program::rewind)
      .def("take_profile", &Program::take_profile);
}

}  // namespace

NB_MODULE(_native, module) {
  // A daemon thread may still hold a program when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("SHORT_SPAN") = kShortSpan;
  nb::class_<Value>(module, "Value");
  nb::class_<Weight>(module, "Weight");
  nb::class_<FeedForward>(module, "FeedForward").def(nb::init<Weight, Weight, Weight>());
  nb::class_<PyProgram> program(module, "Program");
  program.def(nb::init<const std::string&, nb::handle, int>());
  bind_recording(program);
  bind_running(program);

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("read_bandwidth", [](int threads, size_t bytes, int rounds) {
    nb::gil_scoped_release release;
    return read_bandwidth(*usable_kernels().front(), threads, bytes, rounds);
  });
}
