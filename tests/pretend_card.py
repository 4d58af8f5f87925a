"""A GPU for machines without one: CPU tensors that are labelled, and held to CUDA's rules.

It catches a tensor left on the wrong side, and counts the times that the host waits for the card.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA = torch.device("cuda", 0)
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__"}


def on_card(value):
    return isinstance(value, torch.Tensor) and vars(value).get("on_card", False)


def _device_of(value):
    if isinstance(value, torch.Tensor):
        return "cuda" if on_card(value) else "cpu"
    return torch.device(value).type if isinstance(value, str | torch.device) else None


class PretendCard(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.waits = 0
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**30))
        for name in "memory_reserved", "memory_allocated":
            monkeypatch.setattr(torch.cuda, name, lambda _: 0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        card = any(map(on_card, tensors))
        if function is torch.device:
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__ is torch.Tensor.device and card:
            return CUDA
        if name in ("numpy", "__array__") and card and not kwargs.get("force"):
            raise TypeError("a tensor on the card was given to NumPy")
        if name in ("to", "cpu"):
            return self._move(*args, **kwargs) if name == "to" else self._move(args[0], "cpu")
        if kwargs.get("device") is not None:
            card, kwargs["device"] = _device_of(kwargs["device"]) == "cuda", "cpu"
        elif card and name != "copy_":
            # As on CUDA, the host may supply scalars, and indices into a tensor on the card.
            operands = [args[0], *args[2:]] if name in ("__getitem__", "__setitem__") else tensors
            if any(isinstance(t, torch.Tensor) and t.ndim and not on_card(t) for t in operands):
                raise RuntimeError(f"{name} mixes tensors on the card and on the host")
        self.waits += card and name in {*_READS, "nonzero"}
        result = function(*args, **kwargs)
        for leaf in tree_leaves(tuple(result) if isinstance(result, tuple) else result):
            if card and isinstance(leaf, torch.Tensor) and name != "copy_":
                leaf.on_card = True
        return result

    def _move(self, tensor, *args, **kwargs):
        named = [d for d in map(_device_of, [*args, *kwargs.values()]) if d]
        card = named[0] == "cuda" if named else on_card(tensor)
        args, kwargs = tree_map(
            lambda v: "cpu" if isinstance(v, str | torch.device) else v, (args, kwargs)
        )
        result = tensor.to(*args, **kwargs, copy=card != on_card(tensor))
        self.waits += on_card(tensor) and not card
        result.on_card = card
        return result
