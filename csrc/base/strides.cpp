#include "base/strides.h"

namespace eagerlayout {
namespace {

Dims last_to_first(size_t rank) {
  Dims order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

// The dimensions of more than one element, by ascending stride.
Dims by_stride(IntArrayRef sizes, IntArrayRef strides) {
  Dims order;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] != 1) {
      order.push_back(dim);
    }
  }
  sort_dimensions(order, [&](int64_t a, int64_t b) { return strides[a] > strides[b] ? 1 : -1; });
  return order;
}

// TensorIterator's shortcut for operands of one shape and one dense layout.
std::optional<Dims> common_strides(IntArrayRef sizes, c10::ArrayRef<Strided> operands) {
  const auto all = [&](auto test) { return std::all_of(operands.begin(), operands.end(), test); };
  if (!all([&](const Strided& operand) { return operand.sizes == sizes; })) {
    return std::nullopt;
  }
  Dims strides = row_major_strides(sizes);
  const auto laid_out_so = [&](const Strided& operand) {
    return same_layout(sizes, operand.strides, strides);
  };
  if (all(laid_out_so)) {
    return strides;
  }
  if (sizes.size() == 4) {
    strides = channels_last_strides(sizes);
    if (all(laid_out_so)) {
      return strides;
    }
  }
  const IntArrayRef first = operands[0].strides;
  if (is_dense(sizes, first) && all([&](const Strided& operand) { return operand.strides == first; })) {
    return Dims(first);
  }
  return std::nullopt;
}

} // namespace

Dims dense_strides(IntArrayRef sizes, IntArrayRef order) {
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (int64_t dim : order) {
    strides[dim] = stride;
    stride *= sizes[dim];
  }
  return strides;
}

Dims row_major_strides(IntArrayRef sizes) {
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= sizes[dim];
  }
  return strides;
}

Dims channels_last_strides(IntArrayRef sizes) {
  Dims order = last_to_first(sizes.size());
  std::rotate(order.begin(), order.end() - 2, order.end() - 1);
  return dense_strides(sizes, order);
}

Dims format_strides(IntArrayRef sizes, at::MemoryFormat format) {
  return format == at::MemoryFormat::Contiguous ? row_major_strides(sizes) : channels_last_strides(sizes);
}

bool same_layout(IntArrayRef sizes, IntArrayRef a, IntArrayRef b) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (a[dim] != b[dim] && sizes[dim] != 1) {
      return false;
    }
  }
  return true;
}

bool is_dense(IntArrayRef sizes, IntArrayRef strides) {
  int64_t expected = 1;
  for (int64_t dim : by_stride(sizes, strides)) {
    if (strides[dim] != expected) {
      return false;
    }
    expected *= sizes[dim];
  }
  return true;
}

bool is_row_major(IntArrayRef sizes, IntArrayRef strides) {
  int64_t inner = 0;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] != 1 && strides[dim] != 0) {
      if (strides[dim] <= inner) {
        return false;
      }
      inner = strides[dim];
    }
  }
  return true;
}

Dims preserved_strides(Strided input) {
  if (is_dense(input.sizes, input.strides)) {
    return Dims(input.strides);
  }
  return Dims(IntArrayRef(at::infer_dense_strides(input.sizes, input.strides)));
}

Dims iterator_strides(IntArrayRef sizes, c10::ArrayRef<Strided> operands) {
  if (auto strides = common_strides(sizes, operands)) {
    return *strides;
  }
  const auto stride_of = [&](const Strided& operand, int64_t dim) -> int64_t {
    const int64_t own = dim - static_cast<int64_t>(sizes.size() - operand.sizes.size());
    return own < 0 || operand.sizes[own] != sizes[dim] ? 0 : operand.strides[own];
  };
  Dims order = last_to_first(sizes.size());
  sort_dimensions(order, [&](int64_t a, int64_t b) {
    for (const Strided& operand : operands) {
      const int64_t stride_a = stride_of(operand, a), stride_b = stride_of(operand, b);
      if (stride_a == 0 || stride_b == 0) {
        continue;
      }
      if (stride_a != stride_b) {
        return stride_a > stride_b ? 1 : -1;
      }
      if (sizes[a] > sizes[b]) {
        return 1;
      }
    }
    return 0;
  });
  return dense_strides(sizes, order);
}

bool broadcast_into(Dims& sizes, IntArrayRef other) {
  if (other.size() > sizes.size()) {
    sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  }
  const size_t lead = sizes.size() - other.size();
  for (size_t dim = 0; dim < other.size(); ++dim) {
    int64_t& size = sizes[lead + dim];
    if (size == 1) {
      size = other[dim];
    } else if (other[dim] != 1 && other[dim] != size) {
      return false;
    }
  }
  return true;
}

bool place(Strided view, int64_t offset, Strided base, Placement& placement) {
  placement.dims.assign(view.sizes.size(), -1);
  placement.steps.assign(view.sizes.size(), 0);
  placement.offsets.assign(base.sizes.size(), 0);
  placement.split_dim = -1;
  if (offset < 0) {
    return false;
  }
  for (size_t dim = 0; offset != 0 && dim < base.sizes.size(); ++dim) {
    if (base.sizes[dim] != 1) {
      placement.offsets[dim] = offset / base.strides[dim] % base.sizes[dim];
    }
  }
  // The highest index that the view reaches along each base dimension. An index beyond the dimension's size
  // would carry into the next dimension.
  Dims reach = placement.offsets;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    const int64_t size = view.sizes[i], stride = view.strides[i];
    if (size == 1 || stride == 0) {
      continue;
    }
    size_t dim = 0;
    while (dim < base.sizes.size() &&
           !(base.strides[dim] <= stride && stride < base.strides[dim] * base.sizes[dim])) {
      ++dim;
    }
    if (dim == base.sizes.size() || stride % base.strides[dim] != 0) {
      return false;
    }
    const int64_t step = stride / base.strides[dim];
    reach[dim] += step * (size - 1);
    if (reach[dim] >= base.sizes[dim]) {
      const int64_t inner = base.sizes[dim] / step;
      if (base.sizes[dim] % step == 0 && inner < size && size % inner == 0) {
        placement.split_dim = i;
        placement.split_size = inner;
      }
      return false;
    }
    placement.dims[i] = dim;
    placement.steps[i] = step;
  }
  return true;
}

bool relocate(IntArrayRef sizes, Dims& strides, int64_t& offset, Strided base, IntArrayRef physical) {
  if (same_layout(base.sizes, base.strides, physical)) {
    return true;
  }
  // Merge dimensions that are adjacent in both layouts into runs. A view may split a run in any way.
  Dims run_sizes, run_strides, run_physical;
  for (int64_t dim : by_stride(base.sizes, base.strides)) {
    if (!run_sizes.empty() && physical[dim] == run_physical.back() * run_sizes.back()) {
      run_sizes.back() *= base.sizes[dim];
    } else {
      run_sizes.push_back(base.sizes[dim]);
      run_strides.push_back(base.strides[dim]);
      run_physical.push_back(physical[dim]);
    }
  }
  Placement placement;
  if (!place({sizes, strides}, offset, {run_sizes, run_strides}, placement)) {
    return false;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    strides[i] = placement.dims[i] < 0 ? 0 : placement.steps[i] * run_physical[placement.dims[i]];
  }
  offset =
      std::inner_product(run_physical.begin(), run_physical.end(), placement.offsets.begin(), int64_t{0});
  return true;
}

} // namespace eagerlayout
