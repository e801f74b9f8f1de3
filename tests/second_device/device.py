"""A simulated GPU. Its tensors hold real values, in CPU tensors that they wrap.

Like a real GPU, it refuses operations that mix devices, a CPU generator, and conversion to NumPy.
When it stands for Apple's GPU, it also refuses float64 and adaptive pooling. It counts how often
the CPU would have to wait for it. torch can't unregister a device, so importing this module changes
the whole process.
"""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten


class _Module(_DummyBackendModule):
    """What `torch.cuda` is for NVIDIA's GPUs. Random numbers come from the CPU's generator."""

    def manual_seed(self, seed):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


_setup_privateuseone_for_python_backend("simulated", _Module())
DEVICE = torch.device("simulated", 0)

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}


class Refused(BaseException):
    """A real GPU would fail here. It is no `Exception`, so that the product can't catch it."""


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.on_cpu = values
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.on_cpu})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def __reduce_ex__(self, protocol):
        raise Refused("a GPU tensor was saved, so the file would need a GPU to be loaded")

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if hasattr(self, "_is_param") else copy

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise Refused("a GPU tensor was converted to NumPy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return SimulatedGpu.current.__torch_dispatch__(function, types, args, kwargs)


class SimulatedGpu(TorchDispatchMode):
    """While this mode is active, tensors can be created on `DEVICE`."""

    current = None

    def __init__(self, is_apple):
        super().__init__()
        self.is_apple, self.operations, self.waits = is_apple, 0, 0
        SimulatedGpu.current = self

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads_device = any(isinstance(x, DeviceTensor) for x in tensors)
        target = kwargs.get("device")
        writes_device = reads_device if target is None else target.type == DEVICE.type
        if not (reads_device or writes_device):
            return function(*args, **kwargs)
        self.operations += 1
        self._check(function, args, kwargs, tensors)
        self.waits += self._waits_for(function, args, reads_device, writes_device)
        options = kwargs | {"device": torch.device("cpu")} if writes_device and target else kwargs
        plain_args, options = tree_map_only(DeviceTensor, lambda x: x.on_cpu, (args, options))
        results = function(*plain_args, **options)
        if function is aten.copy_.default:
            return args[0]
        if not writes_device:
            return results
        results = tree_map(self._wrap, results)
        return return_and_correct_aliasing(function, args, kwargs, results)

    def _wrap(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        if self.is_apple and value.dtype in (torch.float64, torch.complex128):
            raise Refused("Apple's GPU has no float64")
        # torch doesn't apply a lazy conjugation to the tensor inside a wrapper, so apply it now.
        return DeviceTensor(value.resolve_conj())

    def _check(self, function, args, kwargs, tensors):
        packet = function.overloadpacket
        if kwargs.get("generator") is not None:
            raise Refused(f"{function} got a CPU generator for a GPU tensor")
        if self.is_apple and function.name().startswith(("aten::adaptive", "aten::_adaptive")):
            raise Refused(f"Apple's GPU supports {function} only for some sizes")
        if self.is_apple and "batch_norm" in function.name() and not args[0].is_contiguous():
            raise Refused("batch norm fails for channels_last tensors on Apple's GPU")
        if packet in (aten.copy_, aten._to_copy):
            return
        if packet in _INDEXING and isinstance(args[0], DeviceTensor):
            tensors = [args[0], *args[2:3]]  # The indices of a GPU tensor may be on the CPU.
        # A CPU tensor without axes counts as a number, unless the operation changes it.
        changed = args[0] if function._schema.is_mutable else None
        if any(type(x) is not DeviceTensor and (x.dim() or x is changed) for x in tensors):
            devices = ", ".join(str(x.device) for x in tensors)
            raise Refused(f"{function} got tensors on several devices: {devices}")

    @staticmethod
    def _waits_for(function, args, reads_device, writes_device):
        if function is aten.copy_.default:
            return type(args[0]) is not DeviceTensor
        return function.overloadpacket in _WAITING or (reads_device and not writes_device)


# `torch.tensor(data, device=...)` bypasses dispatch modes, and needs these two kernels instead.
_LIBRARY = torch.library.Library("aten", "IMPL")


def _empty_strided(size, stride, dtype=None, **_):
    return SimulatedGpu.current._wrap(torch.empty_strided(size, stride, dtype=dtype))


def _copy_from(source, target, non_blocking=False):
    getattr(target, "on_cpu", target).copy_(getattr(source, "on_cpu", source))
    return target


_LIBRARY.impl("empty_strided", _empty_strided, "PrivateUse1")
_LIBRARY.impl("_copy_from", _copy_from, "PrivateUse1")


def _through_the_cpu(function, *args):
    if any(type(x) is not DeviceTensor for x in tree_leaves(args) if isinstance(x, torch.Tensor)):
        raise Refused(f"{function} got tensors on several devices")
    results = function(*tree_map_only(DeviceTensor, DeviceTensor.cpu, args))
    return tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), results)


# On any GPU, recurrent layers call fused kernels that the CPU doesn't have.
for _function in (aten.gru_cell.default, aten.lstm.input):
    _LIBRARY.impl(_function, functools.partial(_through_the_cpu, _function), "AutogradPrivateUse1")
