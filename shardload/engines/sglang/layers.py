"""A layer as it was constructed, and the way from there to the tensors that it serves from.

SGLang repacks a layer for its kernel once, and for most formats cannot undo that. So each layer's attributes are noted
before the first load. An update puts them back, loads and repacks anew, and moves the results into the serving tensors,
whose addresses the CUDA graphs hold.
"""

import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from shardload.deferred.queue import has_plain_memory
from shardload.engines.storages import address_of
from shardload.errors import LayoutError, listing
from shardload.kernels.reference import INTEGER_OF_SIZE

_HELPERS = ("quant_method", "scheme", "kernel", "runner", "dispatcher")
_OPAQUE = (Module, ModuleType, type, FunctionType, MethodType)
_DEEPEST_RESULT = 4  # as in a method's config, which has a wrapper, whose storage has a tensor

_Namespace = dict[str, Any]
_Results = dict[str, torch.Tensor | float]


class BlankParameter:
    """A parameter before its load. It keeps no memory alive, since repacking may replace the parameter."""

    def __init__(self, parameter: Parameter) -> None:
        storage = parameter.untyped_storage()
        self.original, self.original_storage = weakref.ref(parameter), weakref.ref(storage)
        self.address, self.nbytes, self.device = storage.data_ptr(), storage.nbytes(), parameter.device
        self._class, self._attributes, self._dtype = type(parameter), dict(vars(parameter)), parameter.dtype
        self._layout = parameter.storage_offset(), parameter.shape, parameter.stride()
        words = _words_of(parameter.data)
        self._initial = (words if words.ndim <= 1 else words[(-1,) * words.ndim]).to("cpu", copy=True)
        """What a load leaves in place: a vector's defaults, or the value that a matrix is padded with."""
        self.data = torch.empty(0)
        """Where updates load it, once it has been placed."""

    def place(self, storage: torch.UntypedStorage) -> None:
        self.data = torch.empty(0, dtype=self._dtype, device=self.device).set_(storage, *self._layout)

    def revived(self) -> Parameter:
        """Return the parameter as it was. It is the same object if that still exists, since models cache them."""
        _words_of(self.data).copy_(self._initial.to(self.device))
        parameter = self.original()
        if parameter is None:
            parameter = torch.Tensor._make_subclass(self._class, self.data.detach())
        _rebind(parameter, self.data, self._attributes)
        return parameter


class BlankLayer:
    """A module that has a `quant_method`, before its load."""

    def __init__(self, name: str, module: Module, known: dict[int, BlankParameter]) -> None:
        """`known` has the parameters of the layers before it, by their ids, since it may be tied to one."""
        self.name, self.module = name, module
        self.parameters: list[BlankParameter] = []
        self._namespaces = dict(_namespaces_of(module))
        self._contents = {prefix: dict(namespace) for prefix, namespace in self._namespaces.items()}
        for contents in self._contents.values():
            for key, value in contents.items():
                if isinstance(value, Parameter) and _has_values(value):
                    if id(value) not in known:
                        known[id(value)] = BlankParameter(value)
                    contents[key] = known[id(value)]
                    self.parameters.append(contents[key])

    def revive(self) -> None:
        """Give the layer the attributes that it was constructed with."""
        revived = {blank: blank.revived() for blank in self.parameters}
        for prefix, namespace in self._namespaces.items():
            contents = self._contents[prefix]
            blanks = {key: revived[value] for key, value in contents.items() if type(value) is BlankParameter}
            _replace(namespace, contents | blanks)

    def namespaces(self) -> list[_Namespace]:
        """Return the dicts that hold its attributes now, and those that did at first."""
        return [*self._namespaces.values(), *(namespace for _, namespace in _namespaces_of(self.module))]

    def results(self) -> _Results:
        """Return the tensors and numbers that a load and its repacking have given it, by their paths."""
        results: _Results = {}
        for prefix, namespace in _namespaces_of(self.module):
            blank = self._contents.get(prefix, {})
            for key, value in namespace.items():
                if value is not blank.get(key):
                    results.update(_leaves(prefix + key, value, _DEEPEST_RESULT))
        return results


class ServingLayer:
    """What a layer's attributes refer to while it serves."""

    def __init__(self, blank: BlankLayer) -> None:
        self._blank, self._results = blank, blank.results()
        self._namespaces = [(namespace, dict(namespace)) for namespace in blank.namespaces()]
        originals = (parameter.original() for parameter in blank.parameters)
        self._originals = [(tensor, tensor.data, dict(vars(tensor))) for tensor in originals if tensor is not None]

    def take_results(self) -> list[torch.Tensor]:
        """Copy what the revived layer has been given into the serving tensors, and return those."""
        results = self._blank.results()
        lost = [path for path in self._results if path.startswith("_parameters.") and path not in results]
        misfits = [path for path, result in results.items() if not _fits(result, self._results.get(path))]
        if unlike := lost + misfits:
            raise LayoutError(
                f"Loading {self._blank.name} again changes {listing(unlike, 3)}, which SGLang's CUDA graphs may hold. "
                "It cannot be updated with this kernel."
            )
        pairs = [(self._results[path], result) for path, result in results.items()]
        tensors = [(own, new) for own, new in pairs if isinstance(own, torch.Tensor) and isinstance(new, torch.Tensor)]
        own_addresses = {address_of(own) for own, _ in tensors}
        moves = [(own, new) for own, new in tensors if not _is_at(new, own)]
        # A result may lie in memory that one of the copies overwrites.
        moves = [(own, new.clone() if address_of(new) in own_addresses else new) for own, new in moves]
        for own, new in moves:
            own.copy_(new)
        return [own for own, _ in tensors]

    def restore(self) -> None:
        for namespace, contents in self._namespaces:
            _replace(namespace, contents)
        for tensor, data, attributes in self._originals:
            _rebind(tensor, data, attributes)


def blank_layers(model: Module) -> list[BlankLayer]:
    """Call it on a model that has just been constructed."""
    known: dict[int, BlankParameter] = {}
    return [BlankLayer(name, module, known) for name, module in model.named_modules() if _is_layer(module)]


def place_parameters(layers: list[BlankLayer]) -> int:
    """Give each parameter its first memory, or else some of its layer's. Return the bytes that had to be added."""
    storages: dict[int, torch.UntypedStorage] = {}
    for blank in (blank for layer in layers for blank in layer.parameters):
        if (storage := blank.original_storage()) is not None and storage.nbytes() >= blank.nbytes:
            storages[blank.address] = storage
    taken, added_bytes = {storage.data_ptr() for storage in storages.values()}, 0
    for layer in layers:
        serving = [parameter.untyped_storage() for parameter in layer.module.parameters(recurse=False)]
        for blank in sorted(layer.parameters, key=lambda blank: -blank.nbytes):
            if blank.address not in storages:
                free = [storage for storage in serving if storage.data_ptr() not in taken]
                fitting = [
                    storage for storage in free if storage.device == blank.device and len(storage) >= blank.nbytes
                ]
                if not fitting:
                    fitting.append(torch.empty(blank.nbytes, dtype=torch.uint8, device=blank.device).untyped_storage())
                    added_bytes += blank.nbytes
                storages[blank.address] = min(fitting, key=len)
                taken.add(storages[blank.address].data_ptr())
            blank.place(storages[blank.address])
    return added_bytes


def _is_layer(module: object) -> bool:
    return isinstance(module, Module) and getattr(module, "quant_method", None) is not None


def _namespaces_of(layer: Module) -> Iterator[tuple[str, _Namespace]]:
    """Yield the dicts of a layer's attributes, and those of the objects that repack it, each with its path."""
    owners: list[tuple[str, Any]] = [("", layer)]
    for prefix, owner in owners:
        yield prefix, vars(owner)
        members = vars(owner)
        if isinstance(owner, Module):
            yield f"{prefix}_parameters.", owner._parameters
            yield f"{prefix}_buffers.", owner._buffers
            yield f"{prefix}_modules.", owner._modules
            members = members | owner._modules
        for key, member in members.items():
            is_helper = key in _HELPERS or hasattr(type(member), "process_weights_after_loading")
            is_new = all(member is not other for _, other in owners)
            if is_helper and is_new and hasattr(member, "__dict__") and not _is_layer(member):
                owners.append((f"{prefix}{key}.", member))


def _leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, torch.Tensor | float]]:
    if isinstance(value, float):
        yield path, value
    elif isinstance(value, torch.Tensor) and _has_values(value):
        yield path, value.data
    elif depth and not isinstance(value, _OPAQUE):
        for key, member in _members_of(value).items():
            yield from _leaves(f"{path}.{key}", member, depth - 1)


def _members_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _has_values(tensor: torch.Tensor) -> bool:
    return has_plain_memory(tensor) and not is_lazy(tensor) and not tensor.is_meta and tensor.numel() > 0


def _fits(result: torch.Tensor | float, own: torch.Tensor | float | None) -> bool:
    if isinstance(result, torch.Tensor) and isinstance(own, torch.Tensor):
        return (result.shape, result.dtype) == (own.shape, own.dtype)
    return isinstance(result, float) and isinstance(own, float) and result == own


def _is_at(result: torch.Tensor, own: torch.Tensor) -> bool:
    return (result.data_ptr(), result.stride()) == (own.data_ptr(), own.stride())


def _rebind(parameter: torch.Tensor, data: torch.Tensor, attributes: _Namespace) -> None:
    parameter.requires_grad = False
    parameter.data = data
    _replace(vars(parameter), attributes)


def _replace(namespace: _Namespace, contents: _Namespace) -> None:
    namespace.clear()
    namespace.update(contents)


def _words_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])
