import pytest
import torch

from shardload import export_checkpoint
from tests.support.making import edited_json, edited_tensors, write_moe
from tests.support.models import tiny_model
from tests.support.releases import experts_and_attention, gptq, write_release, write_w4afp8

# Two ranks can cut these between blocks of 128.
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 128}
MLA = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
# SGLang wants the first three stated, and on a CPU has only YaRN for DeepSeek.
DEEPSEEK = {
    "moe_layer_freq": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 2048,
    },
}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Returns a checkpoint by its name, and writes it the first time. No test may change one."""
    root = tmp_path_factory.mktemp("made")

    def checkpoint(name):
        folder, (family, form) = root / name, name.split("-")
        if folder.exists():
            return folder
        if name == "qwen-w4a16":
            write_moe(folder, 4, 32, symmetric=True, **WIDE)
        elif name == "qwen-w4afp8":
            write_w4afp8(folder)
        elif name == "qwen-gptq":
            settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
            write_release(folder, experts_and_attention(gptq, gptq), settings, hidden_size=256, dtype="float16")
        elif name == "deepseek-bf16":
            write_deepseek(folder)
        elif form == "bf16":
            export_checkpoint(checkpoint("qwen-w4a16"), folder, form)
        else:
            export_checkpoint(checkpoint(f"{family}-bf16"), folder, form)
        return folder

    return checkpoint


def write_deepseek(folder):
    """It has two layers, and a third for multi-token prediction."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "intermediate_size": 256, "num_hidden_layers": 3}
    tiny_model("deepseek_v3", **sizes | MLA).to(torch.bfloat16).save_pretrained(folder)
    with edited_json(folder / "config.json") as config:
        config.update(DEEPSEEK, num_hidden_layers=2, num_nextn_predict_layers=1)
    shapes = {"enorm": (256,), "hnorm": (256,), "shared_head.norm": (256,), "eh_proj": (256, 512)}
    with edited_tensors(folder) as tensors:
        tensors |= {f"model.layers.2.{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
