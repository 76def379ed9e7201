// The ops of ops.py, as calls that append to a program.
#pragma once

#include "ops/attention.h"
#include "ops/delta_net.h"
#include "ops/experts.h"
#include "ops/mtp.h"
#include "ops/project.h"
#include "ops/top_logits.h"
#include "runtime/program.h"

namespace pintpot {

class Recorder : public Program {
 public:
  using Program::Program;
  using SharedExpert = std::pair<Weight, FeedForward>;  // its gate, and its matrices

  const Value& embed(const Weight& table, float scale = 1) {
    set_input(table.rows(), table.columns());
    const Value& out = new_value(table.columns(), false);
    record<EmbedOp>({&out}, table, scale, out);
    return out;
  }

  const Value& norm(const Value& x, const Norm& norm) {
    const Value& out = new_value(x.width, x.per_output);
    record<NormOp>({&x, &out}, x, norm, out);
    return out;
  }

  std::vector<const Value*> project(const Value& x, const std::vector<Weight>& weights) {
    std::vector<const Value*> outs, touched = {&x};
    std::vector<ProjectOp::Target> targets;
    for (const Weight& weight : weights) {
      outs.push_back(&new_value(weight.rows(), x.per_output));
      touched.push_back(outs.back());
      targets.push_back({weight, outs.back()});
    }
    record<ProjectOp>(touched, x, std::move(targets), false);
    return outs;
  }

  void add_projection(const Value& total, const Value& x, const Weight& weight) {
    record<ProjectOp>({&total, &x}, x, std::vector<ProjectOp::Target>{{weight, &total}}, true);
  }

  const Value& zeros(const Value& like) {
    const Value& out = new_value(like.width, like.per_output);
    record<ZerosOp>({&out}, out);
    return out;
  }

  void add_norm(const Value& total, const Value& x, const Norm& norm, float scale) {
    record<AddNormOp>({&total, &x}, total, x, norm, scale);
  }

  void soft_cap(const Value& logits, float cap) { record<SoftCapOp>({&logits}, logits, cap); }

  const Value& glu(const Value& gate, const Value& up, const Glu& glu) {
    const Value& out = new_value(gate.width, gate.per_output);
    record<GluOp>({&gate, &up, &out}, gate, up, glu, out);
    return out;
  }

  const Value& attend(const Value& queries, const Value& keys, const Value& values,
                      const Attention& layer) {
    const Value& out = new_value(int64_t(layer.heads) * layer.head_size, false);
    record<AttentionOp>({&queries, &keys, &values, &out}, queries, keys, values, layer, out);
    return out;
  }

  const Value& delta_net(const Value& qkv, const Value& gate, const Value& alpha, const Value& beta,
                         const DeltaNet& layer) {
    const Value& out = new_value(gate.width, false);
    record<DeltaNetOp>({&qkv, &gate, &alpha, &beta, &out}, qkv, gate, alpha, beta, layer, out);
    return out;
  }

  void add_experts(const Value& total, const Value& x, const Weight& router, int used,
                   const FeedForward& routed, const std::optional<SharedExpert>& shared,
                   const Value* router_input = nullptr, const std::vector<float>& scales = {}) {
    std::vector<const Value*> touched = shared && !router_input
                                            ? project(x, {router, shared->first})
                                            : project(router_input ? *router_input : x, {router});
    if (shared && router_input) touched.push_back(project(x, {shared->first})[0]);
    const Value &logits = *touched[0], *gate = shared ? touched[1] : nullptr;
    touched.insert(touched.begin(), {&total, &x});
    record<ExpertsOp>(touched, total, x, logits, gate, used, routed,
                      shared ? std::optional(shared->second) : std::nullopt, scales);
  }

  const Value& outputs(const Value& x) {
    const Value& out = new_value(x.width, true);
    record<OutputsOp>({&x, &out}, x, out);
    return out;
  }

  // To run in place of the `project` that made `logits`, once `copy_head` has been called.
  void top_logits(const Value& x, const Weight& head, const Value& logits) {
    require(!top_logits_ && head.rows() == input().vocabulary, "a program has one head");
    top_logits_ = &record<TopLogitsOp>({&x, &logits}, x, head, logits);
  }

  void copy_head() {
    require(top_logits_ != nullptr, "the program has no use for a copy of its head");
    top_logits_->make_copy(kernels(), pool());
  }

  void scatter_outputs(const Value& x, const Value& outputs) {
    record<ScatterOutputsOp>({&x, &outputs}, x, outputs);
  }

  const Value& new_input(int width) { return new_value(width, false); }

  const Value& previous_hidden(const Value& x, const Norm& norm) {
    require(!previous_hidden_, "a program carries one state");
    const Value& out = new_value(x.width, false);
    end_model_slot();
    previous_hidden_ = &record<PreviousHiddenOp>({&x, &out}, x, norm, out);
    return out;
  }

  // What `previous_hidden` would give the slot's next token.
  std::span<const float> last_hidden(int slot) const {
    require(previous_hidden_ != nullptr, "the program carries no state");
    uint8_t* memory = slot_at(slot);
    return previous_hidden_->kept(memory, journalled(slot));
  }

  const Value& concat_norms(const Value& first, const Norm& first_norm, const Value& second,
                            const Norm& second_norm) {
    const Value& out = new_value(int64_t(first.width) + second.width, first.per_output);
    record<ConcatNormsOp>({&first, &second, &out}, first, first_norm, second, second_norm, out);
    return out;
  }

  // The next `attend` must be this layer's: the two share their place in the pages.
  void store(const Value& keys, const Value& values, const Attention& layer) {
    require(!layer.window, "a layer with a window cannot store without attending");
    share_pages([&] { record<AttentionOp>({&keys, &values}, keys, values, layer); });
  }

 private:
  const PreviousHiddenOp* previous_hidden_ = nullptr;
  TopLogitsOp* top_logits_ = nullptr;
};

}  // namespace pintpot
