"""A torch tensor whose values have not been read. Its views only describe elements, and anything else reads them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from shardload.deferred.patterns import Pattern
from shardload.deferred.queue import CopyQueue, plain_torch
from shardload.deferred.sources import TensorSource
from shardload.deferred.views import StridedView, through, whole_view

_CPU = torch.device("cpu")
_META = torch.device("meta")


def _functions(properties: str, methods: str) -> frozenset[Any]:
    getters = [getattr(Tensor, name).__get__ for name in properties.split()]
    owners = [(owner, name) for owner in (Tensor, torch) for name in methods.split() if hasattr(owner, name)]
    return frozenset([*getters, *(getattr(owner, name) for owner, name in owners)])


METADATA = _functions(
    "shape dtype device ndim layout itemsize nbytes is_cpu is_cuda is_meta is_sparse requires_grad is_leaf grad_fn",
    "size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point is_complex "
    "is_neg is_conj is_inference get_device requires_grad_ __len__ __hash__",
)
"""These touch no values."""
VIEWS = _functions(
    "data T mT",
    "narrow select chunk split split_with_sizes tensor_split unbind view view_as unflatten squeeze unsqueeze t "
    "transpose swapaxes permute movedim expand detach",
)
"""These touch no values either, and return views."""
_USUALLY_VIEWS = _functions("", "reshape flatten __getitem__")
_EXPOSING = ("data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__", "as_strided")
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_WRITING = ("__setitem__", *(f"__i{name}__" for name in _OPERATORS))


class _SharedValues:
    """What a tensor and its views share: a source, or a contiguous copy of `base`, which is a view of one."""

    __slots__ = ("base", "device", "queue", "source", "values")

    def __init__(
        self, queue: CopyQueue, source: TensorSource, base: StridedView | None = None, device: torch.device = _CPU
    ) -> None:
        self.queue = queue
        self.source = source
        self.base = base
        self.device = device
        self.values: Tensor | None = None
        """All of its values, once something may have written to them."""

    @property
    def whole(self) -> StridedView:
        shaped = self.base or self.source
        return whole_view(shaped.dtype, shaped.shape)

    def in_source(self, view: StridedView) -> StridedView | None:
        """Return the view as one of the source, or None if the source does not have its values in that form."""
        if self.values is not None:
            return None
        return view if self.base is None else through(view, self.base)

    def read(self, view: StridedView) -> Tensor:
        if self.values is not None:
            return view.of(self.values)
        if (in_source := self.in_source(view)) is None:
            return view.of(self.read(self.whole).contiguous())
        return self.queue.read(self.source, in_source).to(self.device)


class UnreadTensor(Tensor):
    # Engines ask for these many times for each tensor. As plain attributes, they bypass `__torch_function__`.
    shape: Any = None
    dtype: Any = None
    device: Any = None
    ndim: Any = None
    is_meta: Any = False
    is_cpu: Any = property(lambda self: self.device.type == "cpu")
    is_cuda: Any = property(lambda self: self.device.type == "cuda")
    _shared: _SharedValues
    _view: StridedView

    def dim(self) -> int:
        return len(self.shape)

    def get_device(self) -> int:
        return -1 if self.device.index is None else int(self.device.index)

    def numel(self) -> int:
        return math.prod(self.shape)

    def narrow(self, dim: Any, start: Any, length: Any) -> Tensor:
        dtype, offset, shape, strides = self._view
        plain = type(dim) is type(start) is type(length) is int and 0 <= dim < len(shape)
        if not (plain and 0 <= start < start + length <= shape[dim]):
            return Tensor.narrow(self, dim, start, length)
        if length == shape[dim]:
            return self
        narrowed = (*shape[:dim], length, *shape[dim + 1 :])
        return _wrapped(self._shared, StridedView(dtype, offset + start * strides[dim], narrowed, strides))

    def unsqueeze(self, dim: int) -> Tensor:
        dtype, offset, shape, strides = self._view
        if dim != 0 or not shape:
            return Tensor.unsqueeze(self, dim)
        return _wrapped(self._shared, StridedView(dtype, offset, (1, *shape), (shape[0] * strides[0], *strides)))

    def unbind(self, dim: Any = 0) -> tuple[Tensor, ...]:
        dtype, offset, shape, strides = self._view
        if dim != 0 or not shape:
            return Tensor.unbind(self, dim)
        views = [StridedView(dtype, offset + index * strides[0], shape[1:], strides[1:]) for index in range(shape[0])]
        return tuple([_wrapped(self._shared, view) for view in views])

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        if memory_format is not torch.contiguous_format:
            return Tensor.contiguous(self, memory_format=memory_format)
        return self if self.is_contiguous() else self._copied(self.device)

    def cpu(self, *args: Any, **options: Any) -> Tensor:
        return self.to(_CPU, *args, **options)

    def to(self, *args: Any, **options: Any) -> Tensor:
        with plain_torch():
            result = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **options)
        if result.dtype != self.dtype or options.keys() - {"device", "dtype", "non_blocking"} or len(args) > 2:
            return Tensor.to(self, *args, **options)
        return self if result.device == self.device else self._copied(result.device)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def queue_copy(self, dst: Tensor) -> StridedView | None:
        """Queue `dst.copy_(self)`, and return the source's view that is copied. Return None if it takes the values."""
        shared = self._shared
        view = shared.in_source(self._view)
        return view if view is not None and shared.queue.add(dst, shared.source, view) else None

    def queue_like(self, pattern: Pattern, slot: int) -> bool:
        """Queue a pattern's copy from this view of a source, which has no values yet. Return False if it cannot be."""
        return self._shared.queue.repeat(pattern, slot, self._shared.source, self._view.start)

    def read(self) -> Tensor:
        """Return the values as an ordinary tensor."""
        with plain_torch():
            return self._shared.read(self._view)

    def lend(self) -> Tensor:
        """Return the values as an ordinary tensor that shares its memory with this one from now on."""
        shared = self._shared
        if shared.values is None:
            with plain_torch():
                shared.values = shared.read(shared.whole).contiguous()
            shared.queue.count_whole(shared.whole.nbytes)
        return self.read()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        sets_own = type(first) is cls and func.__name__ == "__set__"
        if func in METADATA or sets_own or (func is Tensor.copy_ and torch._C._len_torch_dispatch_stack()):
            with torch._C.DisableTorchFunctionSubclass():  # an engine's dispatch mode must see each copy
                return func(*args, **kwargs)
        may_view = type(first) is cls and (func in VIEWS or func in _USUALLY_VIEWS)
        if may_view and (result := args[0]._viewed(func, args[1:], kwargs)) is not None:
            return result
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(Tensor.copy_ if func is torch.ops.aten.copy_.default else func, args, kwargs or {})

    def _copied(self, device: torch.device) -> Tensor:
        shared = self._shared
        if (base := shared.in_source(self._view)) is None:
            return Tensor.clone(self, memory_format=torch.contiguous_format).to(device)
        copy = _SharedValues(shared.queue, shared.source, base, device)
        return _wrapped(copy, copy.whole)

    def _viewed(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Let torch work the view out on the meta device. Return None if the result is no view."""
        if func is Tensor.__getitem__ and not is_basic(args[0]):
            return self._rows(args[0])
        with plain_torch():
            whole = torch.empty(self._shared.whole.nbytes, dtype=torch.uint8, device="meta")
            result = func(self._view.of(whole), *args, **kwargs)
            views = tree_leaves(result)
            if any(view.untyped_storage() is not whole.untyped_storage() for view in views):
                return None
            return tree_map_only(Tensor, self._like, result)

    def _like(self, meta: Tensor) -> Tensor:
        if not meta.numel():
            return torch.empty(meta.shape, dtype=meta.dtype, device=self.device)
        return _wrapped(self._shared, _view_of(meta))

    def _rows(self, index: object) -> Tensor | None:
        """Read only the rows that an index tensor picks, as engines pick a rank's experts."""
        if type(index) is not Tensor or index.dim() != 1 or index.dtype not in (torch.int32, torch.int64):
            return None
        if not 0 < len(index) < len(self) or self.numel() < len(self) << 12:
            return None
        return torch.stack([self[row] for row in index.tolist()])


def unread(queue: CopyQueue, source: TensorSource) -> Tensor:
    return _wrapped(_SharedValues(queue, source), whole_view(source.dtype, source.shape))


def is_basic(index: object) -> bool:
    """Return whether indexing with this gives a view."""
    if type(index) is tuple:
        return all(map(is_basic, index))
    return type(index) in (int, slice) or index is None or index is Ellipsis


def may_write(func: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a function works in place, or has an `out`."""
    name = func.__name__.partition(".")[0]
    in_place = name in _WRITING or (name.endswith("_") and not name.endswith("__"))
    return in_place or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _wrapped(shared: _SharedValues, view: StridedView) -> UnreadTensor:
    dtype, offset, shape, strides = view
    # To C++ it is a meta tensor, so code that bypasses Python gets an error and not a null address.
    tensor: UnreadTensor = Tensor._make_wrapper_subclass(
        UnreadTensor, shape, strides, offset, dtype=dtype, device=_META
    )
    tensor.__dict__.update(
        shape=torch.Size(shape), dtype=dtype, device=shared.device, ndim=len(shape), _shared=shared, _view=view
    )
    return tensor


def _view_of(tensor: Tensor) -> StridedView:
    return StridedView(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function on the values of its unread tensors. One that it may write to keeps its values from then on."""
    name = func.__name__
    first = args[0] if args else None
    is_copy = func in (Tensor.copy_, Tensor.__setitem__)
    if is_copy and type(first) is not UnreadTensor and first.is_meta:  # type: ignore[union-attr]
        return first
    writes = may_write(func, kwargs) and kwargs.get("out") is None
    targets = tree_leaves([kwargs.get("out"), first if writes or name in _EXPOSING else None])
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    ordinary = [tensor for tensor in tensors if type(tensor) is not UnreadTensor]
    values = {}
    for tensor in tensors:
        if type(tensor) is not UnreadTensor:
            continue
        shared = tensor._shared
        shared.queue.settle(ordinary)
        if func is Tensor.copy_ and type(first) is not UnreadTensor:  # it may be on a thread that is not watched
            shared.queue.note_copy(args[0])
        is_target = any(target is tensor for target in targets)
        if not is_target and not is_copy and shared.values is None:
            shared.queue.count_whole(tensor._view.nbytes)
        values[id(tensor)] = tensor.lend() if is_target else tensor.read()
    real_args, real_kwargs = tree_map_only(UnreadTensor, lambda tensor: values[id(tensor)], (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if writes and type(first) is UnreadTensor and result is values[id(first)]:
        if _view_of(result) != first._view:  # it was reshaped in place
            torch.utils.swap_tensors(first, _wrapped(first._shared, _view_of(result)))
        return first
    return result
