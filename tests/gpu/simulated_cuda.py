"""A CUDA device on which whole fits run: its tensors say `cuda:0`, and hold real values on the CPU.

Like CUDA it raises on a mix of devices. It also refuses what is not repeatable there, and notes each time that the
host would wait for all queued work, with the place in our code. It knows nothing of speed, or of CUDA's rounding.
"""

import sys
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import kmeans_lit
from tests.gpu.fake_cuda import ATOMIC_SUMS, borrowed_device_guard

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
PACKAGE = f"{Path(kmeans_lit.__file__).parent}/"
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Their results, or the sizes of those, are needed on the host.
WAITING = {
    aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten.bincount,
    aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.isin, aten.repeat_interleave,
}  # fmt: skip


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=CUDA
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} met a CUDA tensor outside the simulation")

    def __reduce_ex__(self, protocol):
        assert not self.ndim, "a CUDA tensor is pickled"  # but for the module's parameter, which Lightning saves
        return self.cpu().__reduce_ex__(protocol)

    def __repr__(self):
        return f"OnCuda({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass


class Card(TorchDispatchMode):
    """`waits` has the place of each wait, and `uploads` the address of each copy to the device.

    `sent` and `fetched` have the shape of each copy to the device and to the host. `launches` has every operation
    but views and allocations, copies included: its name, and the shape and bytes of each tensor that it was given.
    """

    def __init__(self):
        super().__init__()
        self.waits, self.uploads, self.free_bytes = [], [], 2**33
        self.sent, self.fetched, self.launches = [], [], []
        self._queued = 0  # operations
        self._arriving = []  # copies to the host, which hold nonsense until the host has waited for them
        self._pinned, self._storages = weakref.WeakSet(), weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which spares its import, and a wrapper around each operation

    def bytes_in_use(self):
        return sum(storage.nbytes() for storage in self._storages)

    def is_pinned(self, tensor):
        return not tensor.is_cuda and tensor.untyped_storage() in self._pinned

    def pin(self, tensor):
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def wait(self, until=None):
        """Waiting for an event leaves the device busy if more was queued since, and then does not count."""
        until = self._queued if until is None else until
        if until == self._queued:
            self.waits.append(_place())
        while self._arriving and self._arriving[0][0] <= until:
            _, target, values = self._arriving.pop(0)
            target.copy_(values)

    def launch(self, name, tensors):
        self.launches.append((name, [(tuple(tensor.shape), tensor.nbytes) for tensor in tensors]))

    def record_event(self):
        until = self._queued
        return mock.NonCallableMock(synchronize=lambda: self.wait(until))

    def wait_stream(self, other):
        pass

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op, given = dict(kwargs or {}), func.overloadpacket, []
        plain, options = _unwrap(args, given), {name: _unwrap(value, given) for name, value in kwargs.items()}
        target = kwargs.get("device")
        from_cuda = any(isinstance(tensor, OnCuda) for tensor in given)
        to_cuda = from_cuda if target is None else target.type == "cuda"
        if not (from_cuda or to_cuda):
            return func(*args, **kwargs)
        self._queued += 1
        if not (func.is_view or "empty" in op.__name__):
            self.launch(op.__name__, given)
        if op is aten.linalg_vector_norm and kwargs.get("dtype") == torch.float64 != args[0].dtype:
            self.launch("its cast", given)
        result = func(*plain, **options | ({} if target is None else {"device": CPU}))
        if op is aten._to_copy and from_cuda != to_cuda:
            self._copy(args[0], result, kwargs.get("non_blocking"))
        elif op is aten.copy_ and args[0].is_cuda != args[1].is_cuda:
            self._copy(args[1], args[0], any(args[2:]))
        elif op in INDEXING:
            self._index(*args[:3])
        elif from_cuda and any(tensor.ndim and not tensor.is_cuda for tensor in given):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        if op in WAITING and "output_size" not in kwargs:
            self.wait()
        assert op is not aten.prod, "prod is compiled at its first use"
        adds = op in ATOMIC_SUMS or (op in INDEXING and args[3:4] == (True,)) or (op is aten.bincount and given[1:])
        adds = adds or (op in (aten.cumsum, aten.cumsum_) and result.ndim == 1)
        assert not (adds and result.is_floating_point()), f"{func} adds in no fixed order"
        return self._wrap(result, given if func._schema.is_mutable else [], to_cuda)

    def _wrap(self, value, changed, to_cuda):
        if isinstance(value, list | tuple):
            return type(value)(self._wrap(part, changed, to_cuda) for part in value)
        for tensor in changed:
            if getattr(tensor, "held", tensor) is value:
                if tensor.shape != value.shape:
                    with no_dispatch():
                        tensor.as_strided_(value.shape, value.stride())
                return tensor
        if not (to_cuda and isinstance(value, torch.Tensor)):
            return value
        self._storages.add(value.untyped_storage())
        return OnCuda(value)

    def _copy(self, source, target, non_blocking):
        (self.fetched if source.is_cuda else self.sent).append(source.shape)
        if not source.is_cuda:
            self.uploads.append(source.data_ptr())
        if not source.numel():
            return
        if not (non_blocking and (source.is_cuda or self.is_pinned(source))):
            self.wait()
        elif source.is_cuda:
            self._arriving.append((self._queued, target, target.clone()))
            target.fill_(111)

    def _index(self, tensor, indices, values=None):
        indices = [index for index in indices if index is not None]
        if not tensor.is_cuda or (values is not None and values.ndim and not values.is_cuda):
            raise RuntimeError("Expected all tensors to be on the same device, in indexing")
        masks = [index.is_cuda and index.dtype == torch.bool for index in indices]
        on_host = [part.is_cpu and part.numel() for part in (*indices, *([] if values is None else [values]))]
        if any(masks + on_host):
            self.wait()


def _unwrap(value, given):
    if isinstance(value, list | tuple):
        return [_unwrap(part, given) for part in value]
    if isinstance(value, torch.Tensor):
        given.append(value)
    return value.held if isinstance(value, OnCuda) else value


def _place():
    frame = sys._getframe()
    while frame and not (frame.f_code.co_filename.startswith(PACKAGE) and "devices" not in frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(PACKAGE)}:{frame.f_code.co_name}" if frame else "elsewhere"


@contextmanager
def simulated_cuda():
    card, empty = Card(), torch.empty

    def empty_perhaps_pinned(*size, pin_memory=False, **options):
        return card.pin(empty(*size, **options)) if pin_memory else empty(*size, **options)

    # Pinning is patched, and not dispatched, since a loader's thread is outside the mode.
    stand_ins = {
        "torch.empty": empty_perhaps_pinned,
        "torch.Tensor.is_pinned": lambda tensor: card.is_pinned(tensor),
        "torch.Tensor.pin_memory": lambda tensor: tensor if card.is_pinned(tensor) else card.pin(tensor.clone()),
        "torch.__future__._overwrite_module_params_on_conversion": True,  # a plain parameter cannot become ours
        "torch.Tensor.new_tensor": lambda like, values: torch.tensor(values, dtype=like.dtype, device=like.device),
        "torch.cuda._lazy_init": lambda: None,
        "torch.cuda._exchange_device": lambda index: 0,
        "torch.cuda._maybe_exchange_device": lambda index: 0,
        "torch.cuda.current_stream": lambda device=None: card,
        "torch.cuda.stream": nullcontext,
        "kmeans_lit.core.batch._copy_stream": lambda device: None,
        "torch.cuda.get_device_capability": lambda device=None: (7, 5),  # too old for Triton
        "torch.cuda.mem_get_info": lambda device=None: (card.free_bytes - card.bytes_in_use(), 2**36),
        "torch.cuda.memory_reserved": lambda device=None: 0,
        "torch.cuda.memory_allocated": lambda device=None: 0,
    }
    with ExitStack() as stack:
        stack.enter_context(borrowed_device_guard())
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch(name, stand_in))
        # `torch.tensor(..., device=...)` then makes its copy where the mode can see it.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        with card:
            yield card


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def on_the_card():
    """Return the options that put a Trainer on the simulated device."""
    return {"accelerator": "auto", "strategy": SingleDeviceStrategy(CUDA, Accelerator()), "inference_mode": False}
