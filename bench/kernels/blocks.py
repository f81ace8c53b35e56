"""The blocks of ops that lie between convolutions and matmuls, at sizes well beyond any L2 cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

SMALL_DIVISOR = 64

WIDTH = 1024
TOKENS = (65536, WIDTH)
IMAGES = (128, 256, 56, 56)
CHANNELS = IMAGES[1]
HEADS = (64, 1024, 16, 64)  # Batch, position, head, feature.
LOGITS = (4096, 32000)


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False
    differentiable: bool = True
    batched: bool = True  # Whether `small` shrinks the first dimension.

    def make(self, device: torch.device, small: bool) -> Tensor:
        first, *rest = self.shape
        shape = (max(2, first // SMALL_DIVISOR) if small and self.batched else first, *rest)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        tensor = torch.empty(shape, dtype=self.dtype, device=device, memory_format=layout)
        if not self.dtype.is_floating_point:
            return tensor.random_(LOGITS[1])
        return tensor.normal_() if self.batched else tensor.uniform_(0.5, 1.5)


@dataclass(frozen=True)
class Block:
    """A function, its inputs, and the traffic it cannot avoid.

    The forward pass reads each input and writes each output once. The backward pass reads each
    output's gradient and writes each input's. Any further reads are counted in units of the first
    input: saved activations, and the second pass of a reduction too large to stay on the chip.
    """

    function: Callable[..., Tensor]
    inputs: tuple[Input, ...]
    forward_rereads: int = 0
    backward_rereads: int | None = None  # None: the block is measured forward only.


def _parameter(*shape: int, dtype: torch.dtype = torch.float32, differentiable: bool = True) -> Input:
    return Input(shape, dtype, differentiable=differentiable, batched=False)


def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def _batch_norm_relu(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, training=True).relu_()


def _eval_batch_norm_relu(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias).relu_()


def _layer_norm_cast(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As under autocast: the norm runs in float32, and the next matmul's input is cast."""
    return F.layer_norm(x, (WIDTH,), weight, bias).bfloat16()


def _written_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    upcast = x.float()
    return weight * (upcast * torch.rsqrt(upcast.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.transpose(1, 2)
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


_tokens = Input(TOKENS)
_float_tokens = Input(TOKENS, torch.float32)
_images = Input(IMAGES, channels_last=True)
_feature = _parameter(WIDTH, dtype=torch.bfloat16)
_channel = _parameter(CHANNELS, dtype=torch.bfloat16)
_statistic = _parameter(CHANNELS, differentiable=False)
_batch_norm_inputs = (_images, _parameter(CHANNELS), _parameter(CHANNELS), _statistic, _statistic)
_angles = _parameter(HEADS[1], HEADS[3], dtype=torch.bfloat16, differentiable=False)

BLOCKS = {
    "gelu_8_ops": Block(_gelu, (Input((2**25,), torch.float32),), backward_rereads=1),
    "add_relu": Block(lambda x, y: (x + y).relu_(), (_images, _images)),
    "gated_silu": Block(lambda gate, x: F.silu(gate) * x, (_tokens, _tokens), backward_rereads=2),
    "bias_gelu": Block(lambda x, bias: F.gelu(x + bias), (_tokens, _feature), backward_rereads=1),
    "broadcast_gate": Block(
        lambda x, gate: x * gate.sigmoid(), (_images, Input((*IMAGES[:2], 1, 1))), backward_rereads=1
    ),
    "mixed_layout_add": Block(torch.add, (_images, Input(IMAGES))),
    "cast": Block(lambda x: x.bfloat16(), (_float_tokens,)),
    "bias_gradient": Block(lambda x: x.sum(0).float(), (_tokens,)),
    "conv_bias_gradient": Block(lambda x: x.sum((0, 2, 3)).float(), (_images,)),
    "inner_reduction": Block(lambda x, y: (x * y).sum(1), (_float_tokens, _float_tokens)),
    "outer_reduction": Block(lambda x, y: (x * y).sum(0), (_float_tokens, _float_tokens)),
    "full_reduction": Block(lambda x: x.pow(2).mean(), (_float_tokens,)),
    "batch_norm_relu": Block(_batch_norm_relu, _batch_norm_inputs, forward_rereads=1, backward_rereads=3),
    "eval_batch_norm_relu": Block(_eval_batch_norm_relu, _batch_norm_inputs),
    "layer_norm_cast": Block(
        _layer_norm_cast, (_float_tokens, _parameter(WIDTH), _parameter(WIDTH)), backward_rereads=1
    ),
    "rms_norm": Block(lambda x, w: F.rms_norm(x, (WIDTH,), w, 1e-6), (_tokens, _feature), backward_rereads=1),
    "written_rms_norm": Block(_written_rms_norm, (_tokens, _feature), backward_rereads=1),
    "group_norm_silu": Block(
        lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias)),
        (Input(IMAGES), _channel, _channel),
        backward_rereads=1,
    ),
    "softmax": Block(lambda x: (x * 0.125).softmax(-1), (_tokens,), backward_rereads=1),
    "cross_entropy": Block(
        lambda logits, labels: F.cross_entropy(logits.float(), labels),
        (Input(LOGITS), Input(LOGITS[:1], torch.int64, differentiable=False)),
        backward_rereads=1,
    ),
    "rotary": Block(_rotary, (Input(HEADS), _angles, _angles), backward_rereads=0),
}
