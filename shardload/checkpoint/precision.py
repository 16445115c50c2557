"""Which weights stay float32 if they are stored so, whatever dtype is asked for."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property

import torch

from shardload.checkpoint.weight import Weight
from shardload.families.config import ModelConfig
from shardload.families.names import Kind

_GATE = r"gate\.weight"
_HYPER_CONNECTIONS = r"(^|\.)hc_|_hc\."
_BY_PATTERN = {
    _GATE: """axk1 axk2 bailing_hybrid beam deepseek_ocr2 dots1 dots3_note ergo ernie4_5_moe ernie4_5_vl_moe exaone_moe
        flint glm5_next hy_v3 hy_v4 hy_v4_vl inkling2 inkling2_loop kimi_linear mimo_v2 mimo_v2_flash minicpm5_moe
        minimax_m2 mistral_large4 muse_spark nemotron_h solar_open unlimited_ocr""",
    "conv1d": "bailing_hybrid glm5_next",
    "sink|softmax_offset": "deepseek_v4 deepseek_v41 flint hy_v4 hy_v4_vl openai_privacy_filter",
    _HYPER_CONNECTIONS: "deepseek_v4 deepseek_v41 glm5_next hy_v4 hy_v4_vl",
    r"norm|position_bias|\.ape$": "deepseek_v4 deepseek_v41",
    r"norm|embed_tokens|tok_embeddings|residual|gate\.linear\.weight|gate_kernel": "ergo",
    "fn|scale|base|weights_proj|k_norm|lm_head": "hy_v4 hy_v4_vl",
    "_sconv|global_scale": "inkling inkling_mm_model",
    r"sconv\.(conv1d|weight$)|_convolution|(attention|mlp|final|message)_input|attn_res\.": "inkling2 inkling2_loop",
    r"(message|forget)_gate_proj|(gain|forget)_weight|cross_pass": "inkling2_loop",
    r"rotary_emb|lerope": "mistral_large4",
    "residual_gate": "muse_spark",
    "vision_tokenizer|audio_tokenizer": "apertus1p5",
    "alignment_head": "cohere_asr_v2",
    r"fourier|norm\.(weight|bias)|norm_(mix|start|single)|boundaries|distogram_head": "esmfold2",
    "latent_mean|latent_std|freqs": "gradium_phonon_tts pocket_tts",
    r"conv\.norm": "granite_speech5 granite_speech5_ctc granite_speech5_encoder",
    "codec_model": "kyutai_speech_to_text",
    "audio_tower|multi_modal_projector": "nemotron3_5_transcribe",
    "structure_attention_cell|structure_generator": "slanext",
    "embed_positions": "voxtral",
}
"""The model types whose own code keeps such weights in float32, under their stored names and under transformers'."""
_ROUTING = re.compile(r"\.(gate|router)\.|\.moe_statics\.")


class Float32:
    def __init__(self, model: ModelConfig, weights: Collection[Weight]) -> None:
        self._model, self._weights = model, weights

    def keeps(self, weight: Weight) -> bool:
        role, model = weight.role, self._model
        if role.kind is Kind.ROUTER and (role.leaf != "weight" or model.family.float32_router):
            return True
        if self._pattern.search(weight.name):
            return True
        # No row says what an unlisted family's router needs, so the choice of whoever stored it stands.
        return not model.is_listed and _ROUTING.search(weight.name) is not None and self._is_exception

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        types = {name for each in self._model.types for name in (each, each.removesuffix("_text"))}
        own = (pattern for pattern, listed in _BY_PATTERN.items() if types.intersection(listed.split()))
        return re.compile("|".join((self._model.family.float32, *own)))

    @cached_property
    def _is_exception(self) -> bool:
        """Whether the checkpoint stores other unquantized weights in 16 bits."""
        return any(each.encoding.codes.dtype in (torch.bfloat16, torch.float16) for each in self._weights)
