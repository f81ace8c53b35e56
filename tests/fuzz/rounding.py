"""Stock eager with other rounding, which shows how far a correct result may be from eager's.

No fixed tolerance suits random programs: a comparison, a cast or a norm of equal values turns the last bit
into a large error. So the ops whose rounding may differ are run on operands that are a few bits off.
"""

import math
import re
import weakref

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

ROUNDINGS = 2

_INEXACT = re.compile(
    "conv(?!ert)|norms?$|norm_|sum|mean|var|std|softmax|avg_pool|upsample|mm|matmul|linear|loss|entropy"
    "|sigmoid|tanh|silu|gelu|^elu|^glu|mish|softplus|hardswish"
    "|^(exp|log)_?$|log1p|^sin|^cos|erf|sqrt|pow|lerp|addc"
    "|(pool.d_with_indices|pad.d|unfold|embedding_dense)_backward|(index|scatter)_add|index_put"
)
# Exact by themselves, but after a convolution they may be folded into its weights, in another order.
_FOLDS = re.compile("(add|r?sub|mul|div)_?$|.*batch_norm")


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


class OtherRounding(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        # The storages of convolutions' results, and of what may fold into them.
        self._foldable = weakref.WeakSet()

    def _nudged(self, tensor, terms=1):
        # The error of a long sum grows with its length, but half precision is summed in float32.
        growth = math.sqrt(terms) if tensor.itemsize > 2 else 1
        noise = torch.randn(tensor.shape, generator=self._generator, dtype=torch.float64).to(tensor.device)
        return (tensor * (1 + noise * growth * ROUNDINGS * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)

    def _may_fold(self, name, args):
        follows = any(_is_float(each) and each.untyped_storage() in self._foldable for each in args[:2])
        return name == "convolution" or (follows and _FOLDS.match(name))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func._opname, kwargs or {}
        writes_list = name.startswith("_foreach_") and name.endswith("_")
        if writes_list:
            # A Python handler hides the write from the version counter, and a view would lose its gradient.
            torch.autograd.graph.increment_version(args[0])
        name = "norms" if name == "_foreach_norm" else name.removeprefix("_foreach_")
        folds = self._may_fold(name, args)
        if not folds and not _INEXACT.search(name):
            return func(*args, **kwargs)
        other_args, other_kwargs = _pytree.tree_map_only(
            torch.Tensor, lambda t: self._nudged(t) if _is_float(t) else t.clone(), (args, kwargs)
        )
        if name in ("binary_cross_entropy", "binary_cross_entropy_backward"):
            first = int(name.endswith("backward"))
            for probabilities in other_args[first : first + 2]:
                probabilities.clamp_(0, 1)
        # The real call decides strides, aliasing and errors; the other one gives the values.
        results = func(*args, **kwargs)
        sizes = [real.numel() for real in _pytree.tree_leaves(results) if _is_float(real) and real.numel()]
        if name.endswith("norm") and sizes:
            # The mean's error counts as the input's, and is magnified where the values are all but equal.
            other_args = (self._nudged(args[0], args[0].numel() // min(sizes)), *other_args[1:])
        others = func(*other_args, **other_kwargs)
        if name in ("_softmax", "_log_softmax") and others.dim():
            # A whole row has the error of its sum, which in a logarithm does not shrink with the result.
            ones = torch.ones_like(others.sum(args[1], keepdim=True))
            error = self._nudged(
                ones.to(torch.promote_types(ones.dtype, torch.float32)), others.size(args[1])
            )
            others = others * error if name == "_softmax" else others + error.log()
            others = others.to(results.dtype)
        if name == "gelu":
            # Where `1 + tanh` or `1 + erf` cancels, its last place is still that of 1.
            others = others + args[0] * (self._nudged(torch.ones_like(others)) - 1) / 4
        if name == "binary_cross_entropy_with_logits" and args[0].numel():
            # Its two terms may cancel, and eager rounds each to a last place that is the logit's.
            others = others + args[0].abs().max() * (self._nudged(torch.ones_like(others)) - 1) / 4
        pairs = list(zip(_pytree.tree_leaves(results), _pytree.tree_leaves(others), strict=True))
        for argument, real, other in zip(func._schema.arguments, args, other_args, strict=False):
            if argument.name.startswith("running_"):
                pairs.append((real, other))
        if writes_list:
            pairs += zip(args[0], other_args[0], strict=True)
        largest = max(leaf.numel() for leaf in _pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor))
        pairs = [(real, other) for real, other in pairs if _is_float(real) and real.numel()]
        for real, other in pairs:
            # A norm's result inherits the error of its statistics, which it also returns.
            sums = min(sizes) if name.endswith("norm") else real.numel()
            terms = 1 if func._opname.startswith("_foreach_") and name != "norms" else largest // sums
            real.data.copy_(self._nudged(other, max(1, terms)))
        if folds and pairs:
            self._foldable.add(pairs[0][0].untyped_storage())
        return results
