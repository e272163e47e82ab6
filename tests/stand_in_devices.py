"""What stands in for a GPU: a strict `meta` device, and graphs that replay operations on the CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HOST_READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class OnlyMeta(TorchDispatchMode):
    """`meta` refuses host reads by itself, but some operations take a stray CPU tensor without a word.

    CUDA takes one without dimensions as a plain number, so those pass.
    """

    def __init__(self):
        super().__init__()
        self.operations = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations += 1
        for tensor in tensors_in(args, kwargs, result):
            assert tensor.is_meta or not tensor.dim(), f"{operation} met a tensor on {tensor.device}"
        return result


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result


class TapedGraph:
    """Replays as a CUDA graph does: the same operations on the same memory, and none of the Python."""

    def __init__(self, device):
        self.replays = 0

    def warm_up(self, run):
        with Tape() as tape:
            result = run()
        reads = [operation for operation, *_ in tape.calls if operation.overloadpacket in HOST_READS]
        return result, f"{reads[0]} waits for the GPU" if reads else None

    def capture(self, run, generators):
        with Tape() as self.tape:
            return run()

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        # Unlike a real capture, taping has already done the work once.
        if self.replays == 1:
            return
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, result in self.tape.calls:
                if operation.is_view:
                    continue
                for old, new in zip(tensors_in(result), tensors_in(operation(*args, **kwargs)), strict=True):
                    if old is not new:
                        old.copy_(new)
