"""Plain torch in place of the libraries that need a GPU: Transformer Engine, mamba-ssm and flash-linear-attention.

Megatron's own specs then build the models that trainers build, with fused norms and grouped experts. The stand-ins have
the real modules' parameter names. Megatron's code cuts the parameters, and describes them in `sharded_state_dict()`.
"""

import ast
import inspect
import sys

import tests.engines.megatron.cpu_shim  # isort: skip  # noqa: F401
import torch
from megatron.core.extensions import transformer_engine, transformer_engine_spec_provider
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.gated_delta_net import common as delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_layer
from torch import nn
from torch.nn.functional import linear, rms_norm, silu
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan


def _normalized(hidden, weight, config):
    weight = weight + 1 if config.layernorm_zero_centered_gamma else weight
    return rms_norm(hidden, weight.shape, weight, config.layernorm_epsilon)


def _parameter(config, *shape):
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype))


class Norm(nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.config, self.weight = config, _parameter(config, hidden_size)

    def forward(self, hidden):
        return _normalized(hidden, self.weight, self.config)


class ColumnLinear(ColumnParallelLinear):
    """A class of its own, since latent attention tells modules apart by their class."""


class NormThenColumnLinear(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = _parameter(config, input_size)

    def forward(self, hidden):
        return super().forward(_normalized(hidden, self.layer_norm_weight, self.config))


class DuplicatedLinear(nn.Module):
    def __init__(self, input_size, output_size, *, config, **_):
        super().__init__()
        self.weight = _parameter(config, output_size, input_size)

    def forward(self, hidden):
        return linear(hidden, self.weight), None


def _method_from(module, owner, name):
    """A method from Megatron's source. Its class cannot be made, since the base class is in an absent library."""
    classes = (node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ClassDef))
    (method,) = [node for kind in classes if kind.name == owner for node in kind.body if vars(node).get("name") == name]
    names = vars(module).copy()
    exec(compile(ast.Module([method], []), module.__file__, "exec"), names)
    return names[name]


class GroupedLinear(nn.Module):
    """Has `weight0`, `weight1` and so on, one for each of a rank's experts."""

    num_virtual_experts = 0
    _sharded_state_dict_grouped = _method_from(transformer_engine, "TEGroupedLinear", "_sharded_state_dict_grouped")

    def __init__(self, count, input_size, output_size, *, config, bias, skip_bias_add, pg_collection, **_):
        super().__init__()
        self.num_gemms, self.use_bias, self.skip_bias_add = count, bias, skip_bias_add
        self._pg_collection, self._tp_group = pg_collection, pg_collection.expt_tp
        shape = [output_size, input_size]
        shape[self.cut_axes["weight"]] //= self._tp_group.size()
        for expert in range(count):
            self.register_parameter(f"weight{expert}", _parameter(config, *shape))
            self.register_parameter(f"bias{expert}", _parameter(config, shape[0]) if bias else None)

    def forward(self, hidden, counts):
        biases = [self.get_parameter(f"bias{expert}") if self.use_bias else None for expert in range(self.num_gemms)]
        outputs = [
            linear(tokens, self.get_parameter(f"weight{expert}"), None if self.skip_bias_add else biases[expert])
            for expert, tokens in enumerate(hidden.split(counts))
        ]
        return torch.cat(outputs), biases if self.use_bias and self.skip_bias_add else None

    def get_extra_state(self):
        return None

    def _split_extra_state(self, state):
        return [state] * self.num_gemms

    def sharded_state_dict(self, **options):
        axes = {f"{expert}.{name}": axis for expert in range(self.num_gemms) for name, axis in self.cut_axes.items()}
        return self._sharded_state_dict_grouped(axes, **options)


class GroupedColumnLinear(GroupedLinear):
    cut_axes = {"weight": 0, "bias": 0}  # noqa: RUF012


class GroupedRowLinear(GroupedLinear):
    cut_axes = {"weight": 1}  # noqa: RUF012


class GatedNorm(nn.Module):
    """mamba-ssm's norm."""

    sharded_state_dict = _method_from(mamba_mixer, "ExtendedRMSNorm", "sharded_state_dict")

    def __init__(self, size, eps, group_size, dtype, **_):
        super().__init__()
        self.eps, self.group_size, self.weight = eps, group_size, nn.Parameter(torch.empty(size, dtype=dtype))

    def forward(self, hidden, gate):
        groups = (hidden * silu(gate)).unflatten(-1, (-1, self.group_size))
        return rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight


_MODULES = {
    "TENorm": Norm,
    "TELinear": DuplicatedLinear,
    "TEColumnParallelLinear": ColumnLinear,
    "TELayerNormColumnParallelLinear": NormThenColumnLinear,
    "TERowParallelLinear": RowParallelLinear,
    "TEColumnParallelGroupedLinear": GroupedColumnLinear,
    "TERowParallelGroupedLinear": GroupedRowLinear,
    "TEDotProductAttention": DotProductAttention,
}
transformer_engine.TENorm.__new__ = lambda cls, *args, **options: Norm(*args, **options)  # a default of HybridModel
for _name, _module in list(sys.modules.items()):
    if _name.startswith("megatron."):
        vars(_module).update({name: _MODULES[name] for name in _MODULES.keys() & vars(_module).keys()})
multi_token_prediction.is_inference_column_parallel_linear = lambda module: False  # it compares with absent classes
moe_layer.HAVE_TE, moe_layer.TELinear = True, DuplicatedLinear  # for the projections around latent experts
transformer_engine_spec_provider.is_te_min_version = lambda version: True
delta_net.HAVE_FLA = True  # in deterministic mode, Megatron uses its own torch kernels
mamba_mixer.HAVE_MAMBA_SSM, mamba_mixer.mamba_chunk_scan_combined = True, mamba2_chunk_scan
mamba_mixer.ExtendedRMSNorm = GatedNorm
