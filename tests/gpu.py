"""A stand-in for a GPU on torch: every tensor counts as one in the device's memory."""

import contextlib
import inspect

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

TO_NUMPY = (torch.Tensor.numpy, torch.Tensor.__array__)


def is_on_host(tensor):
    """True for the result of `cpu()`, and for a generator's state."""
    return hasattr(tensor, "is_on_host") or (tensor.dtype == torch.uint8 and tensor.ndim == 1)


def callers():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        yield frame.f_code


class Transfers(TorchFunctionMode):
    def __init__(self, waits, lacks):
        super().__init__()
        self.waits, self.lacks = waits, lacks

    def __torch_function__(self, function, types, args=(), kwargs=None):
        moves = function in (*TO_NUMPY, torch.Tensor.cpu, torch.Tensor.tolist)
        if (moves or function in self.lacks) and not is_on_host(args[0]):
            if not moves:
                raise NotImplementedError(f"{function.__name__} has no kernel on this device.")
            # Keras calls `cpu()` only if the device is really another.
            if function in TO_NUMPY and all(c.co_name != "convert_to_numpy" for c in callers()):
                raise TypeError("can't convert cuda:0 device type tensor to numpy.")
            if all("data_adapters" not in code.co_filename for code in callers()):
                self.waits.append(function.__name__)
        if function is torch.Tensor.cpu:
            (copy := args[0].clone()).is_on_host = True
            return copy
        return function(*args, **kwargs or {})


class Reads(TorchDispatchMode):
    """Notes the operations whose result, or its shape, the host must have before it can go on."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        # `one_hot` checks its range only on the CPU.
        if waits and all(code.co_name != "one_hot" for code in callers()):
            self.waits.append(str(function))
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def pretended(lacks=()):
    """Gives a list that grows with each wait of the host. `lacks` are functions with no kernel."""
    waits = []
    with Transfers(waits, lacks), Reads(waits):
        yield waits
