"""An MTP layer built from transformers' layers, which shares no code or convention with ours.

As in training, entry t joins the hidden state at t with token t + 1, and nothing is cached.
"""

import copy
import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from pintpot.formats import dequantize
from pintpot.loader import open_checkpoint
from tests.oracles.required import import_oracle

torch = import_oracle("torch")

GGUF_NAMES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


class MtpHead(torch.nn.Module):
    """Its parameters are named as the makers' `mtp.*` tensors are."""

    def __init__(self, model) -> None:
        super().__init__()
        config, trunk = copy.copy(model.config), model.model
        config.layer_types = ["full_attention"]
        width, norm = config.hidden_size, type(trunk.norm)
        self.pre_fc_norm_embedding = norm(width, eps=config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(width, eps=config.rms_norm_eps)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.layers = torch.nn.ModuleList([type(trunk.layers[0])(config, 0)])
        self.norm = norm(width, eps=config.rms_norm_eps)
        self._turns = trunk.rotary_emb.forward

    def forward(self, embeddings, hidden, positions=None):
        """All are [sequences, tokens, width], but `positions`: [3, sequences, tokens]."""
        count = hidden.shape[1]
        if positions is None:
            positions = torch.arange(count).expand(3, len(hidden), count)
        both = self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)
        x = self.fc(torch.cat(both, dim=-1))
        causal = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, self._turns(x, positions), attention_mask=causal))


@torch.no_grad()
def drafts(model, head, embeddings, count, allowed, positions=None):
    """The tokens to follow a sequence of [tokens, width], and their probabilities."""
    inputs, embed = embeddings[None], model.model.embed_tokens
    where = None if positions is None else positions[:, None, : inputs.shape[1] - 1]
    hidden = model.model(inputs_embeds=inputs[:, :-1], position_ids=where).last_hidden_state
    tokens, chances = [], []
    for _ in range(count):
        where = None if positions is None else positions[:, None, 1 : inputs.shape[1]]
        state = head(inputs[:, 1:], hidden, where)[:, -1:]
        chance, best = model.lm_head(state)[0, 0, allowed].softmax(-1).max(-1)
        tokens.append(allowed[best])
        chances.append(float(chance))
        inputs = torch.cat([inputs, embed(torch.tensor([tokens[-1:]]))], dim=1)
        hidden = torch.cat([hidden, state], dim=1)
    return tokens, chances


def save_folder(model, head, folder: Path) -> Path:
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"mtp.{name}": weight.numpy() for name, weight in head.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return folder


def save_gguf(model, head, folder: Path) -> Path:
    """The trunk is as we read it from safetensors, so no value heads may share a key head."""
    model.save_pretrained(folder)
    trunk, depth, path = open_checkpoint(folder), len(model.model.layers), folder / "model.gguf"
    writer = gguf.GGUFWriter(path, trunk.architecture)
    settings = {**trunk.hyperparameters, "block_count": depth + 1, "nextn_predict_layers": 1}
    for key, value in settings.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{trunk.architecture}.{key}", value, kind)
    for name, tensor in trunk.tensors.items():
        writer.add_tensor(name, dequantize(tensor.data, tensor.type))
    for name, weight in head.state_dict().items():
        ours = GGUF_NAMES[name.removeprefix("layers.0.").removesuffix(".weight")]
        writer.add_tensor(f"blk.{depth}.{ours}.weight", weight.numpy() + np.float32("norm" in name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
