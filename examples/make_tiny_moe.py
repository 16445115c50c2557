"""Make a Qwen3-MoE with random weights, quantized to W3A16. Nothing is downloaded.

python examples/make_tiny_moe.py FOLDER
"""

import argparse
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from quantizing import save_quantized, weight_only_scheme
from tokenizers import Tokenizer, decoders, models

TINY = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "tie_word_embeddings": False,
}


def weight_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, width, head = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "mlp.gate": (config["num_experts"], hidden),
    }
    expert = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    for number in range(config["num_experts"]):
        layer |= {f"mlp.experts.{number}.{name}": shape for name, shape in expert.items()}
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], hidden))
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes | {"model.norm": (hidden,)}


def random_weights(config: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for module, shape in weight_shapes(config).items():
        noise = 0.02 * torch.randn(shape, generator=generator)
        yield f"{module}.weight", (1 + noise if "norm" in module else noise).bfloat16()


def write_tiny_moe(folder: Path) -> None:
    save_quantized(folder, TINY, random_weights(TINY), weight_only_scheme(bits=3, group_size=128))
    # A token for each printable character and for each pair of 20 letters, so that any output can be read.
    letters = string.ascii_lowercase[:20]
    tokens = [*string.printable[:97], *(first + second for first in letters for second in letters)]
    tokens += [f"<{number}>" for number in range(TINY["vocab_size"] - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="?"))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    write_tiny_moe(folder)
    print(f"Wrote a tiny W3A16 MoE to {folder}")
