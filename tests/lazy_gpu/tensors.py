"""The lazy GPU's tensors: host tensors whose storage is marked, and two modes that torch's calls go by."""

import ctypes

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.lazy_gpu.streams import DEVICE, on_the_host

POISON = 0x55
aten = torch.ops.aten
TAKE_HOST_INDEXES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def on_gpu(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "on_lazy_gpu")


def _mark(tensor):
    tensor.untyped_storage().on_lazy_gpu = True
    return tensor


def _poisoned(tensor):
    ctypes.memset(tensor.untyped_storage().data_ptr(), POISON, tensor.untyped_storage().nbytes())
    return _mark(tensor)


def _tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def is_pinned(driver, tensor):
    address = tensor.data_ptr()
    registered = any(0 <= address - start < length for start, length in driver.pinned.copy().items())
    return registered or hasattr(tensor.untyped_storage(), "pinned_by_torch")


class Placement(TorchFunctionMode):
    """Answers where a tensor is, and turns every request for the GPU into one for marked host memory."""

    def __init__(self, driver):
        super().__init__()
        self._driver = driver

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        there = bool(args) and on_gpu(args[0])
        if there and name in ("device", "is_cuda", "is_cpu", "get_device"):
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False, "get_device": DEVICE.index}[name]
        if there and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy")
        if there and name in ("tolist", "__repr__"):
            return func(self._to(args[0], "cpu"), **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._to(*args, **kwargs) if name == "to" else self._named(name, *args, **kwargs)
        if name == "is_pinned":
            return is_pinned(self._driver, args[0])
        if name == "pin_memory":
            return self._pinned(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._pinned(func(*args, **kwargs))
        device = kwargs.get("device", DEVICE if there and name == "new_tensor" else None)
        if name == "_parse_to" or device is None or not (there or torch.device(device).type == "cuda"):
            return self._call(func, args, kwargs)
        if args and not isinstance(args[0], Tensor) and hasattr(args[0], "__cuda_array_interface__"):
            interface = args[0].__cuda_array_interface__
            memory = (ctypes.c_char * interface["shape"][0]).from_address(interface["data"][0])
            return _mark(torch.frombuffer(memory, dtype=torch.uint8))
        made = self._call(func, args, kwargs | {"device": "cpu"})
        if name == "empty":
            self._driver.check_device(device)
            return _poisoned(made)
        return self._to(made, device, non_blocking=not there and name not in ("tensor", "as_tensor"))

    def _call(self, func, args, kwargs):
        self._driver.thread.in_gpu_call = any(map(on_gpu, _tensors(args, kwargs)))
        try:
            return func(*args, **kwargs)
        finally:
            self._driver.thread.in_gpu_call = False

    def _pinned(self, tensor):
        self._driver.check_thread("pinning memory")
        tensor.untyped_storage().pinned_by_torch = True
        return tensor

    def _named(self, kind, tensor, device=None, non_blocking=False):
        return self._to(tensor, device or kind, non_blocking=non_blocking)

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = on_gpu(args[0]) if args and isinstance(args[0], Tensor) else device and device.type == "cuda"
        if device is None or not (to_gpu or on_gpu(tensor)):
            return tensor.to(*args, copy=copy, **kwargs)
        if to_gpu and device.type == "cuda":
            self._driver.check_device(device)
        if to_gpu == on_gpu(tensor):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        with on_the_host():
            moved = torch.empty_like(tensor, dtype=dtype)
        if to_gpu:
            _poisoned(moved)
        elif non_blocking:
            self._pinned(moved)
        return moved.copy_(tensor.detach(), non_blocking)


class Deferral(TorchDispatchMode):
    """Queues every operation on the GPU's tensors, in place of running it."""

    def __init__(self, driver):
        super().__init__()
        self._driver = driver

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func, args, kwargs):
        operands = _tensors(args, kwargs)
        if not operands and self._driver.thread.in_gpu_call:
            made = func(*args, **kwargs)
            return made if made.ndim == 0 else _mark(made)
        if not any(map(on_gpu, operands)) or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func is aten.copy_.default:
            return self._copy(*args, **kwargs)
        if func is aten._foreach_copy_.default:
            for into, source in zip(args[0], args[1], strict=True):
                self._copy(into, source, *args[2:], **kwargs)
            return None
        if func.overloadpacket not in TAKE_HOST_INDEXES and any(t.ndim and not on_gpu(t) for t in operands):
            self._driver.fail(f"{func} has operands on both the host and the GPU")
        if func._schema.is_mutable:
            return self._mutate(func, args, kwargs)
        if _needs_values(func, operands):
            self._driver.current_stream().synchronize()
            return tree_map_only(Tensor, _mark, func(*args, **kwargs))
        return self._compute(func, args, kwargs)

    def _copy(self, into, source, non_blocking=False):
        """As in CUDA, a copy returns early only with dense pinned memory, or once it has its source."""
        host = next((tensor for tensor in (into, source) if not on_gpu(tensor) and tensor.ndim), None)
        direct = host is None or (is_pinned(self._driver, host) and host.is_contiguous())
        target, origin = aten.alias(into), aten.alias(source) if direct or host is into else source.clone()
        self._driver.launch(lambda: target.copy_(origin), "a copy")
        queued = non_blocking and (direct or host is source)
        if (host is not None or not on_gpu(into)) and not queued:
            self._driver.current_stream().synchronize()
        return into

    def _mutate(self, func, args, kwargs):
        schema = func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        written = [
            given[each.name] for each in schema.arguments if each.alias_info and each.alias_info.is_write
        ]
        args, kwargs = _as_launched((args, kwargs))
        self._driver.launch(lambda: func(*args, **kwargs), str(func))
        return None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)

    def _compute(self, func, args, kwargs):
        """Run it now only for the shapes of its results, which a view also is."""
        try:
            result = func(*args, **kwargs)
        except (IndexError, RuntimeError):  # perhaps for a poisoned index
            blank = tree_map_only(Tensor, lambda t: t if t.is_floating_point() else t * 0, args[1:])
            result = func(args[0], *blank, **kwargs)
        outputs = _tensors(result)
        if not all(map(on_gpu, outputs)):
            outputs = [aten.alias(output if on_gpu(output) else _poisoned(output)) for output in outputs]
            args, kwargs = _as_launched((args, kwargs))

            def kernel():
                for output, value in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
                    output.copy_(value)

            self._driver.launch(kernel, str(func))
        return result


def _as_launched(arguments):
    """A kernel keeps the shapes that it was launched with, and the values of what came from the host."""
    return tree_map_only(Tensor, lambda t: aten.alias(t) if on_gpu(t) else t.clone(), arguments)


def _needs_values(func, operands):
    if func.overloadpacket is aten.index:
        return any(index.dtype == torch.bool for index in operands[1:])
    tagged = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(func.tags)
    return bool(tagged) or func.overloadpacket in (aten.item, aten.is_nonzero)
