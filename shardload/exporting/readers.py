"""Which exports transformers and the engines would misread. shardload itself reads them all.

tests/exporting/test_readers.py holds each of these notes against what transformers does.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardload.checkpoint.checkpoint import Checkpoint
from shardload.errors import ShardloadError, listing
from shardload.exporting.options import ExportOptions
from shardload.families.config import ModelConfig, is_mistral_native
from shardload.families.family import LINEARS, MERGED, SKIPPED
from shardload.families.fusing import split_groups
from shardload.families.names import Kind, role_of
from shardload.formats.encoding import Encoding, Role
from shardload.quantize.output import Output
from shardload.sharding.rules import coverage
from shardload.versions import require

_INSTEAD = "shardload.from_pretrained loads it correctly."


class Readers:
    """What is known of the programs that will load some outputs.

    A family's row tells that for its usual modules. For anything else, transformers builds the model and is asked.
    """

    def __init__(self, source: Checkpoint, outputs: Sequence[Output], options: ExportOptions, method: str) -> None:
        self._ignore = options.ignore
        self._method, self._is_native = method, is_mistral_native(source.config)
        self._model: ModelConfig = source.model_config
        self._quantized = [output for output in outputs if output.encoding.quantized]
        self._matrices = [output.name for output in outputs if len(output.source.shape) == 2]
        self._experts = [output for output in outputs if self._is_expert(output)]
        self._modules, self._unasked = None, ""
        is_multimodal = any(isinstance(section, dict) and "model_type" in section for section in source.config.values())
        is_doubtful = options.include or is_multimodal or not self._model.is_listed
        if is_doubtful and self._model.describes_model and method != "modelopt":
            try:
                require("transformers", "That check")
                from shardload.models.modules import Modules

                self._modules = Modules.of(source)
            except ShardloadError as error:
                self._unasked = str(error)

    def kept_modules(self) -> set[str]:
        """Return transformers' own names for the linear modules that stay unquantized, which it may have renamed."""
        if self._modules is None:
            return set()
        reached = {module for output in self._quantized for module in self._modules.filled_by(output.name)}
        return self._modules.linears - reached - {output.name.removesuffix(".weight") for output in self._quantized}

    def notes(self) -> Iterator[str]:
        yield from self._engine_notes()
        if self._method == "modelopt":  # transformers reads none, and says so itself
            return
        if self._unasked:
            yield f"It is unchecked whether transformers can load this export. {self._unasked}"
        faults = [self._other_modules(), self._expert_fault(), self._short_blocks(), self._packed_too_long()]
        for fault in filter(None, faults):
            yield f"transformers will not load this export correctly: {fault} {_INSTEAD}"

    def _engine_notes(self) -> Iterator[str]:
        family = self._model.family
        if self._is_native:
            yield (
                "This export keeps Mistral's own names, for which engines reorder the rows of wq and wk but not all "
                "of their scales. Serve it with vLLM's --load-format shardload --config-format shardload, or export "
                "from the copy with a config.json."
            )
        quantized = [output.name for output in self._quantized]
        if names := [name for name in quantized if family.reordered and re.search(family.reordered, name)]:
            yield (
                f"vLLM and SGLang reorder the rows of {listing(names, 2)} as they load, but not all of their scales "
                "and zero points. They may then give wrong outputs without an error. Leave these out of `include`."
            )
        if split := split_groups(set(quantized), self._matrices, family):
            yield (
                f"vLLM and SGLang fuse {listing(split[0], 6)} into one matrix, but only some of those are quantized, "
                "so they may refuse this export or misread it. Name all of them in `include`, or all in `ignore`."
            )
        if family.engines_need_stacks and any(len(output.source.shape) == 2 for output in self._experts):
            yield (
                f"vLLM and SGLang will skip this export's experts, since they take those of {self._model.type} only "
                "stacked. Export like its MXFP4 release, leave them out of `include`, or serve it with vLLM's "
                "--load-format shardload --config-format shardload."
            )
        dense = [output.name for output in self._experts if not output.encoding.quantized]
        if family.engines_need_stacks and not all(map(self._is_ignored, dense)):
            yield (
                f"The experts of {self._model.type} stay unquantized, since no program but shardload reads them in "
                "this format. To quantize them, export like its MXFP4 release, or pass include=['*.experts']."
            )

    def _is_ignored(self, stack: str) -> bool:
        return any(coverage(pattern)(stack) for pattern in self._ignore)

    def _is_expert(self, output: Output) -> bool:
        is_matrix = len(output.source.shape) > 1 and not output.name.endswith("bias")
        return is_matrix and role_of(output.name, self._model.family).kind is Kind.EXPERTS

    def _other_modules(self) -> str | None:
        if (modules := self._modules) is None:
            return None
        experts = {output.name for output in self._experts}
        # compressed-tensors also takes an untied embedding, if its codes are not packed.
        takes_embedding = self._method == "compressed-tensors" and not self._model.ties_head
        names = []
        for output in self._quantized:
            if output.name in experts:
                continue
            parts = [part.name for part in output.tensors()]
            if not modules.takes_quantized(output.name, parts, or_embedding=takes_embedding and output.name in parts):
                names.append(output.name)
        if names:
            return f"it takes scales only for a Linear module that it loads as stored, and not for {listing(names, 3)}."
        return None

    def _expert_fault(self) -> str | None:
        separate = [output for output in self._experts if len(output.source.shape) == 2]
        if not separate:
            return None
        way = self._model.family.transformers_experts
        if self._modules is not None and not self._model.is_listed:
            if self._modules.takes_quantized(separate[0].name, []):
                return None
            way = MERGED if self._modules.filled_by(separate[0].name) else SKIPPED
        if way == SKIPPED or (way == LINEARS and self._method != "compressed-tensors"):
            return f"it takes the experts of {self._model.type} only stacked, and gives these random values."
        if way == MERGED and self._method == "compressed-tensors":
            faults = (_merging_fault(output.encoding) for output in separate)
            return next((fault for fault in faults if fault), None)
        return None

    def _packed_too_long(self) -> str | None:
        """compressed-tensors decodes a model when it is first called, and some models need their weights before."""
        if self._modules is None or self._method != "compressed-tensors":
            return None
        model, advice = self._modules.model, "unless it is given CompressedTensorsConfig(dequantize=True)."
        reached = {module: output for output in self._quantized for module in self._modules.filled_by(output.name)}
        linears = {model.get_submodule(name): reached[name] for name in self._modules.linears & reached.keys()}
        packed = [linear for linear, output in linears.items() if output.encoding.codes.part != "weight"]
        if packed and _initialises_through(model, packed):
            return f"it looks for the weights of packed modules as it builds a {self._model.type}, and raises, {advice}"
        if model.config.is_encoder_decoder and not linears.keys().isdisjoint(model.get_encoder().modules()):
            return f"its `generate` calls the encoder while that is still quantized, and raises, {advice}"
        return None

    def _short_blocks(self) -> str | None:
        for output in self._quantized:
            cell, shape = output.encoding.cell, output.source.shape
            if cell == (128, 128) and any(size > 128 and size % 128 for size in shape):
                return f"it spreads blocks evenly over a matrix, and 128 does not divide {output.name}, of {shape}."
        return None


def _initialises_through(model: Any, packed: Sequence[Any]) -> bool:
    """Return whether a model on the meta device reads these modules' weights as it initialises their parents."""
    for module in model.modules():
        module._is_hf_initialized = next(module.parameters(recurse=False), None) is not None
    for linear in packed:
        del linear.weight
    try:
        model.initialize_weights()
    except Exception as error:  # some models cannot be initialised on the meta device at all
        return isinstance(error, AttributeError) and "weight" in str(error)
    return False


def _merging_fault(encoding: Encoding) -> str | None:
    """transformers decodes compressed-tensors' experts as it stacks them, and knows only some forms."""
    faults: Mapping[str, object] = {
        "are left unquantized": not encoding.quantized,
        "have zero points": encoding.field(Role.ZERO),
        "have a global scale": encoding.field(Role.GLOBAL_SCALE),
        "are MXFP8": encoding.quantized and encoding.fixed_grid and encoding.codes.dtype.is_floating_point,
    }
    return next((f"it cannot stack experts that {what}." for what, applies in faults.items() if applies), None)
