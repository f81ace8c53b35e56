"""For tests of the shape of autograd's graph."""

import torch


def nodes_of(tensor):
    """The names of the nodes that a backward pass from the tensor would run, less the leaves', sorted."""
    found, unvisited = set(), [tensor.grad_fn]
    while unvisited:
        node = unvisited.pop()
        if node is not None and node not in found and not hasattr(node, "variable"):
            found.add(node)
            unvisited.extend(following for following, _ in node.next_functions)
    return sorted(node.name() for node in found)


def whole_numbers(shape, device):
    """Small enough that a layer's sums are exact in any order, even in bfloat16."""
    return torch.empty(shape, device=device).random_(-2, 3)
