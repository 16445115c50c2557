"""Tiny transformers models with random weights. They are the oracle for Megatron models of the same architecture."""

import json
import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checking import stacked_by_hand, stored_tensors
from tests.support.making import write
from tests.support.models import error_of

VOCABULARY = 300  # padded to 512 for four ranks, so that the last holds nothing but padding
STEP = 2**-5  # about one step of the 4-bit grid. Adding it to every value needs no knowledge of the layout.
TOKENS = torch.randint(1, 60, (2, 24), generator=torch.Generator().manual_seed(0))

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "tie_word_embeddings": False}
_DENSE = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 128}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MIXTRAL = _DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MOE = _DENSE | _ROUTED | {"num_experts": 4, "norm_topk_prob": True}
_SHARED = {"shared_expert_intermediate_size": 192}
_SIGMOID = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
_GLM = _DENSE | _SIGMOID | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
_DEEPSEEK = {key: value for key, value in _GLM.items() if key != "head_dim"} | {"num_key_value_heads": 8}
_DEEPSEEK |= {"q_lora_rank": 96, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 32}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 4}
_DELTA_NET |= {"linear_num_value_heads": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 4, "time_step_min": 1e-9}
_NEMOTRON = {"layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"], "num_hidden_layers": 4}
FAMILIES = {
    "llama": _DENSE,
    "mistral": _DENSE,
    "mixtral": _MIXTRAL,
    "qwen2": _DENSE,
    "qwen2_moe": _QWEN_MOE | _SHARED | {"norm_topk_prob": False},
    "qwen3": _DENSE,
    "qwen3_moe": _QWEN_MOE,
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm4_moe": _GLM | {"attention_bias": True, "use_qk_norm": True},
    "gpt_oss": _MIXTRAL | {"intermediate_size": 64, "sliding_window": 8},  # square experts, as in the releases
    "qwen3_next": _QWEN_MOE | _SHARED | _DELTA_NET,
    "qwen3_5_text": _DENSE | _DELTA_NET,
    "qwen3_5_moe_text": _QWEN_MOE | _SHARED | _DELTA_NET,
    "nemotron_h": _DENSE | _SIGMOID | _MAMBA | _NEMOTRON | {"moe_shared_expert_intermediate_size": 192},
}
_CLASS_OF = {"kimi_k2": "deepseek_v3"}  # Kimi-K2 has DeepSeek-V3's architecture, and no class in transformers
_EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}
_PER_LAYER = ("layer_types", "layers_block_type")
# The stored names of a prediction layer's enorm, hnorm, eh_proj and last norm. Without a row, they are DeepSeek's.
_QWEN_MTP = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
_MTP_MODULES = dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN_MTP)
_MTP_MODULES["nemotron_h"] = [f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")]


class Twin:
    """`folder` has the model as its release would. `weights` and `config` are what the folder holds.

    transformers drops the layers for multi-token prediction. With `mtp`, it runs them as more decoder layers, and
    `logits` puts the norms and the projection around them.
    """

    def __init__(self, folder, family, mtp=False, **changes):
        settings = _COMMON | FAMILIES[family] | changes
        self.folder, self.mtp, self._depth = folder, mtp, settings["num_hidden_layers"]
        self.architecture = AutoConfig.for_model(_CLASS_OF.get(family, family), **settings)
        self._model = _random_model(self.architecture.model_type, _with_mtp_layers(settings) if mtp else settings)
        self._model.save_pretrained(folder)
        self.architecture.save_pretrained(folder)
        self.config = json.loads((folder / "config.json").read_text())
        self.config |= {"model_type": family, "architectures": [type(self._model).__name__], "dtype": "float32"}
        saved = stored_tensors(folder)
        self._stored_names = {name: self._under_mtp(name) if family in _MTP_MODULES else name for name in saved}
        self.weights = {self._stored_names[name]: weight for name, weight in saved.items()}
        if mtp:
            self._add_mtp_modules(family)
        write(folder, self.weights, **self.config)

    def _under_mtp(self, name):
        match = re.fullmatch(r".*\.layers\.(\d+)(\..*)", name)
        is_mtp = match and int(match[1]) >= self._depth
        return f"mtp.layers.{int(match[1]) - self._depth}{match[2]}" if is_mtp else name

    def _add_mtp_modules(self, family):
        size, norm = self.architecture.hidden_size, _last_norm(self._model)
        self._around = torch.nn.ModuleList(type(norm)(size, epsilon_of(self.architecture)) for _ in range(3))
        self._around.insert(2, torch.nn.Linear(2 * size, size, bias=False))
        _randomize(self._around)
        deepseek = [f"model.layers.{self._depth}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        self._names_around = [f"{module}.weight" for module in _MTP_MODULES.get(family, deepseek)]
        self.weights |= {name: part.weight.data for name, part in zip(self._names_around, self._around, strict=True)}
        self.config["mtp_num_hidden_layers" if "qwen3_5" in family else "num_nextn_predict_layers"] = 1

    def int4_release(self, folder):
        """compressed-tensors itself quantizes it."""
        from quantizing import save_quantized, weight_only_scheme

        weights = [(name, weight.bfloat16()) for name, weight in self.weights.items()]
        save_quantized(folder, self.config | {"dtype": "bfloat16"}, weights, weight_only_scheme(4, 32))
        return folder

    @torch.no_grad()
    def logits(self, weights=None):
        """transformers' logits for TOKENS, with these stored weights. With `mtp`, the prediction layer's follow."""
        weights = weights or self.weights
        state = {name: weights[stored] for name, stored in self._stored_names.items()}
        model = type(self._model).from_pretrained(None, config=self._model.config, state_dict=state, **_EAGER)
        if not self.mtp:
            return logits_of(model)
        for name, module in zip(self._names_around, self._around, strict=True):
            module.weight.data = weights[name]
        enorm, hnorm, projection, last_norm = self._around
        layers, outputs = model.get_decoder().layers, []
        next_tokens = torch.nn.functional.pad(TOKENS[:, 1:], (0, 1))

        def enter(layer, args):
            outputs.append(_last_norm(model)(args[0]))
            embedded = model.get_input_embeddings()(next_tokens)
            return projection(torch.cat([enorm(embedded), hnorm(outputs[0])], -1)), *args[1:]

        def leave(layer, args, hidden):
            outputs.append(last_norm(hidden))

        with layers[self._depth].register_forward_pre_hook(enter), layers[-1].register_forward_hook(leave):
            logits_of(model)
        return model.lm_head(torch.cat(outputs, 1))


def assert_same_logits(actual, expected):
    """Megatron's logits go on with those of the vocabulary's padding, which is zeros."""
    count = expected.shape[-1]
    assert error_of(actual[..., :count], expected) < 1e-5
    assert not actual[..., count:].any()


def with_stacked_experts(weights, under=""):
    """Stack the experts whose names begin so."""
    modules = {name.partition(".experts.")[0] + ".experts" for name in weights if ".experts.0." in name}
    for module in (module for module in modules if module.startswith(under)):
        others = {name: weight for name, weight in weights.items() if not name.startswith(module)}
        weights = others | stacked_by_hand(weights, module)
    return weights


def as_megatron_gives(weights, config):
    """Qwen3.5's releases stack their experts, though `save_pretrained` does not. A Megatron source follows those."""
    return with_stacked_experts(weights) if config.model_type.startswith("qwen3_5") else weights


@torch.no_grad()
def logits_of(model):
    return model.eval()(TOKENS, use_cache=False).logits


def _last_norm(model):
    decoder = model.get_decoder()
    return getattr(decoder, "norm", None) or decoder.norm_f


def epsilon_of(config):
    return getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon


def _with_mtp_layers(settings):
    kinds = ["full_attention", "moe"] if "layers_block_type" in settings else ["full_attention"]
    longer = {key: settings[key] + kinds for key in _PER_LAYER if key in settings}
    return settings | longer | {"num_hidden_layers": settings["num_hidden_layers"] + len(kinds)}


def _random_model(model_type, settings):
    config = AutoConfig.for_model(model_type, **settings)
    model = AutoModelForCausalLM.from_config(config, **_EAGER)
    _randomize(model)
    return model


def _randomize(module):
    """Every weight then matters, and bfloat16 holds each value. Norms stay near their first value, 1 or 0."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if "bias" in name:  # with larger ones, some expert would get no token
            tensor.copy_((noise * 0.03).bfloat16())
        elif tensor.ndim > 1:
            tensor.copy_((noise * 0.1).bfloat16())
        else:
            tensor.copy_((noise * 0.3 + tensor.eq(1).all()).bfloat16())
