"""An accelerator written in Python, for finding device faults without one.

Its tensors keep their values on the CPU. As CUDA does, it refuses to mix devices, and raises when its memory is full.
It counts its operations, the copies to it, the bytes that leave it, and each time that the host would have to wait for
it. Importing this file changes torch for good, so only the jobs beside it do.
"""

import weakref
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero}
CROSSES = {aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_, aten._pack_padded_sequence}
counts = Counter()


def require_index(device):
    if isinstance(device, torch.device) and device.index is None:
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got: {device}")


class Backend:
    "The device's module, as `torch.cuda` is CUDA's."

    total, share, n_cards = 1 << 40, 1.0, 1
    held = {}  # the bytes of each storage that is alive

    def hold(self, storage):
        if id(storage) in self.held:
            return
        if self.total < 1 << 40 and self.memory_allocated() + storage.nbytes() > self.share * self.total:
            raise torch.OutOfMemoryError("The simulated device is out of memory")
        self.held[id(storage)] = storage.nbytes()
        weakref.finalize(storage, self.held.pop, id(storage))

    def memory_allocated(self, device=None):
        return sum(list(self.held.values()))

    memory_reserved = memory_allocated

    def mem_get_info(self, device=None):
        return self.total - self.memory_allocated(), self.total

    def get_per_process_memory_fraction(self, device=None):
        require_index(device)
        return self.share

    def set_per_process_memory_fraction(self, share, device=None):
        require_index(device)
        self.share = share

    def __getattr__(self, name):
        answers = {"is_initialized": True, "is_available": True, "current_device": 0, "device_count": self.n_cards}
        answers |= {"_is_in_bad_fork": False, "get_amp_supported_dtype": [torch.float16, torch.bfloat16]}
        if name in answers or name in ("synchronize", "empty_cache", "manual_seed_all"):
            return lambda *_: answers.get(name)
        raise AttributeError(name)

    def manual_seed(self, seed):
        torch.default_generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


card = Backend()
_setup_privateuseone_for_python_backend("sim", card)
DEVICE = torch.device("sim", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        shape = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **shape)
        tensor.values_ = values
        card.hold(values.untyped_storage())
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_})"

    def __tensor_flatten__(self):
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["values_"])

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.values_ = other.values_

    def tolist(self):
        return self.cpu().tolist()

    def as_subclass(self, _):
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, *args, **kwargs or {})


def run(op, *args, **kwargs):
    if op.overloadpacket in FUSED:
        return FUSED[op.overloadpacket](*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if op.overloadpacket not in CROSSES and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    to_host = kwargs.get("device") == torch.device("cpu") or (op.overloadpacket is aten.copy_ and args[0].is_cpu)
    masked = op.overloadpacket is aten.index and any(
        index is not None and index.dtype == torch.bool for index in args[1]
    )
    counts["bytes to host"] += to_host and tensors[-1].nbytes
    counts["waits"] += to_host or masked or op.overloadpacket in WAITS
    counts["copies"] += op.overloadpacket in CROSSES and not to_host and any(t.is_cpu and t.ndim for t in tensors)
    counts["operations"] += not op.is_view
    owners = {id(tensor.values_): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.values_, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        out = op(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if to_host:
        return out
    return tree_map_only(
        torch.Tensor, lambda t: owners[id(t)] if id(t) in owners and op._schema.is_mutable else OnDevice(t), out
    )


library = torch.library.Library("aten", "IMPL")
for op in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
):
    library.impl(op, lambda *args, op=op, **kwargs: run(op, *args, **kwargs), "PrivateUse1")
library.impl("_copy_from", lambda source, target, *_: run(aten.copy_.default, target, source), "PrivateUse1")


def rms_norm(x, shape, weight, eps):
    "One kernel, as CUDA has."
    counts["operations"] += 1
    scale = (x.values_.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return OnDevice((x.values_ * scale * weight.values_).to(x.dtype)), OnDevice(scale)


def rms_norm_backward(grad, x, shape, scale, weight, needed):
    counts["operations"] += 1
    normed, d_normed = x.values_ * scale.values_, grad.values_ * weight.values_
    d_x = (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * scale.values_
    return OnDevice(d_x.to(x.dtype)), OnDevice((grad.values_ * normed).flatten(0, -2).sum(0).to(weight.dtype))


FUSED = {aten._fused_rms_norm: rms_norm, aten._fused_rms_norm_backward: rms_norm_backward}
library.impl("_fused_rms_norm", rms_norm, "PrivateUse1")


def in_half(op, *args, **kwargs):
    "Autocast, for the products."
    dtype = torch.get_autocast_dtype("sim")
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, args)
    with torch.autocast("sim", enabled=False):
        return op(*args, **kwargs)


others = torch.library.Library("_", "IMPL")
others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for op in (aten.linear, aten.addmm, aten.mm, aten.bmm, aten.matmul, aten.scaled_dot_product_attention):
    library.impl(op.default, lambda *args, op=op.default, **kwargs: in_half(op, *args, **kwargs), "AutocastPrivateUse1")
