// pintpot._native.Program: turns Python's layer descriptions and spans into native ones.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "ops/recorder.h"
#include "python/arrays.h"

namespace pintpot {
namespace {

template <class T>
std::vector<T> copy_of(nb::handle object, const char* name) {
  if (object.attr(name).is_none()) return {};
  const auto array = field<Array<T>>(object, name);
  return {array.data(), array.data() + array.size()};
}

Norm to_norm(nb::handle norm) {
  return {copy_of<float>(norm, "weight"), field<float>(norm, "epsilon")};
}

std::optional<Norm> to_optional_norm(nb::handle norm) {
  return norm.is_none() ? std::nullopt : std::optional(to_norm(norm));
}

class PyProgram : public Recorder, public WeightKeeper {
 public:
  PyProgram(const std::string& instruction_set, nb::handle capacity, int threads)
      : Recorder(find_kernels(instruction_set),
                 {field<int>(capacity, "pages"), field<int>(capacity, "slots"),
                  field<int>(capacity, "step_tokens"), field<int>(capacity, "step_spans"),
                  field<int>(capacity, "step_outputs"), threads}),
        WeightKeeper(kernels()),
        key_codec_(find_codec(kernels(), field<std::string>(capacity, "key_codec"))),
        value_codec_(find_codec(kernels(), field<std::string>(capacity, "value_codec"))) {}

  Attention to_attention(nb::handle layer) const {
    const nb::object rope = layer.attr("rope");
    return {field<int>(layer, "heads"),
            field<int>(layer, "kv_heads"),
            field<int>(layer, "head_size"),
            {copy_of<float>(rope, "frequencies"), copy_of<int32_t>(rope, "axes"),
             field<bool>(rope, "adjacent"), field<float>(rope, "magnitude")},
            to_optional_norm(layer.attr("query_norm")),
            to_optional_norm(layer.attr("key_norm")),
            field<bool>(layer, "gated"),
            &key_codec_,
            &value_codec_,
            field<bool>(layer, "skips_first"),
            field<double>(layer, "score_scale"),
            to_optional_norm(layer.attr("value_norm")),
            field<int>(layer, "window"),
            copy_of<float>(layer, "sinks")};
  }

 private:
  const CodecKernels &key_codec_, &value_codec_;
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

std::vector<int> run(PyProgram& program, const std::vector<nb::object>& given,
                     const std::vector<Program::Part>& parts, bool advances) {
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
                     field<int>(span, "outputs"), field<bool>(span, "as_long"),
                     field<int>(span, "top_k"), keep(integers, span, "adjusted")});
  }
  nb::gil_scoped_release release;
  return program.run(std::move(spans), parts, advances);
}

nb::ndarray<nb::numpy, float> rows(PyProgram& program, const Value& value) {
  require(value.data != nullptr, "the program has not started");
  const size_t count = value.max_rows(program.capacity()), width = value.width;
  return {value.data, {count, width}};
}

constexpr auto kOwned = nb::rv_policy::reference_internal;

void bind_drafting(nb::class_<PyProgram>& program) {
  program.def("scatter_outputs", &Recorder::scatter_outputs)
      .def("new_input", &Recorder::new_input, kOwned)
      .def(
          "previous_hidden",
          [](PyProgram& self, const Value& x, nb::handle norm) {
            return &self.previous_hidden(x, to_norm(norm));
          },
          kOwned)
      .def(
          "concat_norms",
          [](PyProgram& self, const Value& first, nb::handle first_norm, const Value& second,
             nb::handle second_norm) {
            return &self.concat_norms(first, to_norm(first_norm), second, to_norm(second_norm));
          },
          kOwned)
      .def("store", [](PyProgram& self, const Value& keys, const Value& values,
                       nb::handle layer) { self.store(keys, values, self.to_attention(layer)); })
      .def(
          "last_hidden",
          [](PyProgram& self, int slot) {
            const auto state = self.last_hidden(slot);
            return nb::ndarray<nb::numpy, const float>(state.data(), {state.size()});
          },
          kOwned);
}

void bind_recording(nb::class_<PyProgram>& program) {
  program.def("weight", &WeightKeeper::weight)
      .def("embed", &Recorder::embed, kOwned)
      .def(
          "norm",
          [](PyProgram& self, const Value& x, nb::handle norm) {
            return &self.norm(x, to_norm(norm));
          },
          kOwned)
      .def("project", &Recorder::project, kOwned)
      .def("add_projection", &Recorder::add_projection)
      .def("zeros", &Recorder::zeros, kOwned)
      .def("add_norm", [](PyProgram& self, const Value& total, const Value& x, nb::handle norm,
                          float scale) { self.add_norm(total, x, to_norm(norm), scale); })
      .def("soft_cap", &Recorder::soft_cap)
      .def(
          "glu",
          [](PyProgram& self, const Value& gate, const Value& up, nb::handle glu) {
            return &self.glu(gate, up, to_glu(glu));
          },
          kOwned)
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
      .def("add_experts", &Recorder::add_experts, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg())
      .def("outputs", &Recorder::outputs, kOwned)
      .def("top_logits", &Recorder::top_logits)
      .def("size", &Program::size)
      .def("keep", &Program::keep)
      .def("expect_slots", &Program::expect_slots)
      .def("finish", [](PyProgram& self, const Value& result) {
        const Footprint footprint = self.finish(result);
        return std::tuple(footprint.page_bytes, footprint.slot_bytes, footprint.scratch_bytes);
      });
}

void bind_running(nb::class_<PyProgram>& program) {
  program
      .def(
          "start",
          [](PyProgram& self) {
            self.start();
            return rows(self, self.result());
          },
          kOwned)
      .def("rows", rows, kOwned)
      .def("preload", &WeightKeeper::preload)
      .def("copy_head", &Recorder::copy_head, Unlocked())
      .def("run", run)
      .def("copy_page", &Program::copy_page, Unlocked())
      .def("copy_slot", &Program::copy_slot, Unlocked())
      .def("rewind", &Program::rewind)
      .def("take_profile", &Program::take_profile);
}

template <auto kMethod, class Byte>
void transfer(PyProgram& self, int index, const Buffer<Byte>& bytes) {
  Program& program = self;
  nb::gil_scoped_release release;
  (program.*kMethod)(index, view(bytes));
}

// With no conversion: an export into a converted copy would be lost.
void bind_saving(nb::class_<PyProgram>& program) {
  const auto index = nb::arg();
  const auto bytes = nb::arg().noconvert();
  program.def("export_page", transfer<&Program::export_page, uint8_t>, index, bytes)
      .def("import_page", transfer<&Program::import_page, const uint8_t>, index, bytes)
      .def("export_slot", transfer<&Program::export_slot, uint8_t>, index, bytes)
      .def("import_slot", transfer<&Program::import_slot, const uint8_t>, index, bytes);
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<PyProgram> program(module, "Program");
  program.def(nb::init<const std::string&, nb::handle, int>());
  bind_recording(program);
  bind_drafting(program);
  bind_running(program);
  bind_saving(program);
}

}  // namespace pintpot
