"""Running transformers' own weight conversions on lazy tensors, so that each rank reads only its part."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from shardload.versions import require

require("transformers", "Loading into a transformers model")

# ruff: noqa: E402
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from shardload.checkpoint.weight import Weight
from shardload.core.lazy import LazyTensor, NotAView, lazy
from shardload.errors import CheckpointError, listing
from shardload.families.names import by_unique_spelling, canonical
from shardload.models.private_names import MODEL_NAMES, require_names
from shardload.models.values import Computed, Value
from shardload.models.view_operations import as_view


@dataclass
class _Conversion:
    """One converter with the stored weights that it takes, each under the pattern that it matched."""

    model: Any
    name: str
    converter: Any
    inputs: list[tuple[str, Weight]]

    def run(self, value_of: Callable[[Weight], Any], operations: list[Any] | None = None) -> dict[str, Any]:
        converter = copy.deepcopy(self.converter)
        converter.operations = operations or converter.operations
        for pattern, weight in self.inputs:
            converter.add_tensor(self.name, weight.name, pattern, partial(value_of, weight))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: converted[0] if isinstance(converted, list) else converted for name, converted in results.items()}

    def values(self) -> Mapping[str, Value]:
        """Return each result as a lazy tensor, or as a `Computed` if it needs real values."""
        weights = [weight for _, weight in self.inputs]
        views = [as_view(operation) for operation in self.converter.operations]
        try:
            with suppress(NotAView):
                results = self.run(lazy, views)
                if all(isinstance(result, LazyTensor) for result in results.values()):
                    return results
            shapes = self.run(lambda weight: torch.empty(weight.shape, device="meta"))
        except Exception as error:
            names = listing((weight.name for weight in weights), 3)
            raise CheckpointError(f"transformers cannot convert {names} into {self.name}: {error}") from error
        return {
            name: Computed(tuple(tensor.shape), weights, partial(self._compute, name))
            for name, tensor in shapes.items()
        }

    def _compute(self, name: str, read: Callable[[Weight], torch.Tensor]) -> torch.Tensor:
        return self.run(read)[name]  # type: ignore[no-any-return]


class Conversions:
    """Renames and rearranges stored weights as a transformers model does when it loads them."""

    def __init__(self, model: Any, names: Iterable[str], stored: Iterable[str] = ()) -> None:
        """With the `stored` names, one that transformers has no place for takes a free place that is spelt alike."""
        require_names("transformers", model, MODEL_NAMES)
        self._model, self._stored = model, list(stored)
        self._names = dict.fromkeys(names, True)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._by_pattern = {
            pattern: converter for converter in self._converters for pattern in converter.source_patterns
        }
        self._ignored = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]

    def renamed(self, stored: str) -> str:
        return self._route(stored)[0]

    def converts(self, stored: str) -> bool:
        return self._route(stored)[1] is not None

    def targets(self, stored: str) -> list[str]:
        """Return the model's tensors that a stored weight fills, wholly or in part."""
        name, pattern = self._route(stored)
        patterns = [] if pattern is None else self._by_pattern[pattern].target_patterns
        names = [name, *(name.replace(patterns[0], other) for other in patterns[1:])]
        return [target for target in names if target in self._names]

    def is_state(self, names: Iterable[str]) -> bool:
        """Return whether all of the names that the model has a place for are its own."""
        return all(name in self._names or not self.targets(name) for name in names)

    def ignores(self, stored: str) -> bool:
        return any(pattern.search(name) for name in (stored, self.renamed(stored)) for pattern in self._ignored)

    def values(self, weights: Iterable[Weight]) -> Iterable[tuple[str, Value]]:
        conversions: dict[str, _Conversion] = {}
        for weight in sorted(weights, key=lambda weight: dot_natural_key(weight.name)):
            name, pattern = self._route(weight.name)
            if name in self._names and pattern is None:
                yield name, lazy(weight)
            elif name in self._names:
                conversion = _Conversion(self._model, name, self._by_pattern[pattern], [])
                conversions.setdefault(name, conversion).inputs.append((pattern, weight))
        for conversion in conversions.values():
            yield from conversion.values().items()

    def guesses_axes(self, stored: str) -> bool:
        """Return whether transformers transposes this weight only if the shapes differ, which misreads a square one."""
        pattern = self._route(stored)[1]
        operations = [] if pattern is None else self._by_pattern[pattern].operations
        return any(getattr(operation, "check_dims", False) for operation in operations)

    def _route(self, stored: str) -> tuple[str, Any]:
        name, pattern = self._exact_route(stored)
        if name not in self._names and self._stored:
            alike = self._by_spelling.get(canonical(name))
            name = name if alike is None or alike in self._reached else alike
        return name, pattern

    def _exact_route(self, stored: str) -> tuple[str, Any]:
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, self._names)
        return (stored, None) if name not in self._names and stored in self._names else (name, pattern)

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        return by_unique_spelling(self._names)

    @cached_property
    def _reached(self) -> set[str]:
        return {self._exact_route(stored)[0] for stored in self._stored}
