"""Device functions that generated kernels call as `rt.NAME`, with the results of ATen's CUDA kernels.

Operands are blocks or scalars of one dtype and broadcastable shapes; a literal takes its partner's dtype.
Compile workers load this file by path, so it imports nothing but Triton.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice


@triton.jit
def _match(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Unlike `tl.broadcast`, `tl.where` does not round a literal to fp32. The selects fold away.
    return tl.where(True, a, b), tl.where(False, a, b)


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    if x.dtype.is_bf16() or x.dtype.is_fp16():
        return x.to(tl.float32)
    else:
        return x


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.bfloat16)


@triton.jit
def round_bf16(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.bfloat16).to(tl.float32)


@triton.jit
def round_fp16(x: tl.tensor) -> tl.tensor:
    return tl.cast(x, tl.float16).to(tl.float32)


@triton.jit
def first_of_pairs(x: tl.tensor) -> tl.tensor:
    """[a, b, c, d] becomes [a, a, c, c]."""
    first, _ = tl.split(tl.reshape(x, [x.numel // 2, 2]))
    return tl.reshape(tl.join(first, first), x.shape)


@triton.jit
def second_of_pairs(x: tl.tensor) -> tl.tensor:
    """[a, b, c, d] becomes [b, b, d, d]."""
    _, second = tl.split(tl.reshape(x, [x.numel // 2, 2]))
    return tl.reshape(tl.join(second, second), x.shape)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is only for fp64."""
    dividend, divisor = _match(a, b)
    if dividend.dtype.is_fp64():
        return dividend / divisor
    else:
        return tl.div_rn(dividend, divisor)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `tl.sqrt` is only for fp64."""
    value = x  # Assignment turns a literal into a scalar.
    if value.dtype.is_fp64():
        return tl.sqrt(value)
    else:
        return tl.sqrt_rn(value)


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    value = x  # Assignment turns a literal into a scalar.
    if value.dtype.is_floating():
        # Triton 3.6 computes `-x` as `0 - x`, which leaves +0 positive.
        return value * -1.0
    else:
        return -value


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    left, right = _match(a, b)
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL).to(left.dtype)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    left, right = _match(a, b)
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL).to(left.dtype)


@triton.jit
def max_over(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, maximum, keep_dims=True)


@triton.jit
def min_over(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.reduce(x, axis, minimum, keep_dims=True)


@triton.jit
def _leading_bits(x: tl.tensor) -> tl.tensor:
    """Truncates to 12 significant bits."""
    if x.dtype.is_fp64():
        return (x.to(tl.int64, bitcast=True) & -(1 << 41)).to(tl.float64, bitcast=True)
    else:
        return (x.to(tl.int32, bitcast=True) & -(1 << 12)).to(tl.float32, bitcast=True)


@triton.jit
def weighted_mean(values: tl.tensor, counts: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Along axis 1, over which `counts` add up to `count`. Exact if the values are equal.

    A rough mean is the pivot, since an element could be an outlier. Its low bits are cleared, or each
    difference from it would round the same way.
    """
    share = 1 / count
    # A little short, so that rounding cannot overflow.
    pivot = _leading_bits(tl.sum(values * (counts * (share * 0.9999)), 1, keep_dims=True))
    # Large terms are divided before they are added, and small ones after, to stay in range.
    large = tl.abs(pivot) > 1
    rest = tl.sum((values - pivot) * (counts * tl.where(large, share, 1)), 1, keep_dims=True)
    return tl.fma(rest, tl.where(large, 1, share), pivot)


@triton.jit
def is_last(counter: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Checks a program in. The last of `count` sees what the others stored, and zeroes the counter."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == count - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def add_rows(first_row: tl.tensor, count: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Adds float32 rows that other programs stored. Unrolled, so that several loads are in flight."""
    total = tl.zeros(first_row.shape, tl.float32)
    for start in range(0, count, 8):
        for step in tl.static_range(8):
            row = start + step
            total += tl.load(first_row + row * stride, mask & (row < count), 0, cache_modifier=".cg")
    return total


@triton.jit
def coarse_erf(x: tl.tensor) -> tl.tensor:
    """Within 5e-7 of erf, in half the instructions. The polynomial is a fit of log2(erfc) from 0 to 4."""
    z = tl.minimum(tl.abs(x), 4.0)
    power = tl.fma(z, 0.000228352554, -0.00404768158)
    power = tl.fma(z, power, 0.0314957798)
    power = tl.fma(z, power, -0.150100037)
    power = tl.fma(z, power, -0.918056309)
    power = tl.fma(z, power, -1.62793398)
    return libdevice.copysign(1 - tl.exp2(z * power), x)


@triton.jit
def dropout_keeps(
    position: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    keep: tl.tensor,
    vector: tl.constexpr,
    threads: tl.constexpr,
) -> tl.tensor:
    """Each thread of ATen's kernel has a Philox subsequence, and each draw from that serves four elements.

    Triton sees that four neighbouring positions share a draw, and computes it once.
    """
    index = position.to(tl.int32)
    draw = index // 4
    load = draw // (vector // 4)
    counter = offset // 4 + (load // threads * (vector // 4) + draw % (vector // 4))
    thread = load % threads
    first, second, third, fourth = tl.philox(
        seed, counter.to(tl.int32), (counter >> 32).to(tl.int32), thread, thread * 0
    )
    is_even = (index & 1) == 0
    bits = tl.where((index & 2) == 0, tl.where(is_even, first, second), tl.where(is_even, third, fourth))
    return tl.fma(bits.to(tl.float32), 2.0**-32, 2.0**-33) < keep


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder that has the dividend's sign. An integer divisor must not be 0 or -1."""
    dividend, divisor = _match(a, b)
    if dividend.dtype.is_floating():
        # `%` on floats is inexact once the quotient is large.
        return libdevice.fmod(_widen(dividend), _widen(divisor)).to(dividend.dtype)
    else:
        return dividend % divisor


@triton.jit
def _truncation_rounded_up(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Whether a truncating division that left `rest` gave one more than the floor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder that has the divisor's sign. An integer divisor must not be 0 or -1."""
    dividend, divisor = _match(a, b)
    rest = fmod(dividend, divisor)
    return tl.where(_truncation_rounded_up(rest, divisor), rest + divisor, rest)


@triton.jit
def _floor_divide_floats(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    dividend, divisor = _widen(a), _widen(b)
    rest = fmod(dividend, divisor)
    quotient = divide(dividend - rest, divisor)
    quotient = tl.where(_truncation_rounded_up(rest, divisor), quotient - 1, quotient)
    # The quotient is a whole number but for rounding. ATen holds that number in the operands' dtype.
    whole = _widen(libdevice.floor(quotient).to(a.dtype))
    whole = tl.where(quotient - whole > 0.5, whole + 1, whole)
    ratio = divide(dividend, divisor)
    whole = tl.where(quotient == 0, libdevice.copysign(quotient, ratio), whole)
    return tl.where(divisor == 0, ratio, whole).to(a.dtype)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Python's `//`. Pass fp16 and bf16 operands as they are. An integer divisor must not be 0 or -1."""
    dividend, divisor = _match(a, b)
    if dividend.dtype.is_floating():
        return _floor_divide_floats(dividend, divisor)
    else:
        quotient = dividend // divisor
        return tl.where(_truncation_rounded_up(dividend % divisor, divisor), quotient - 1, quotient)
