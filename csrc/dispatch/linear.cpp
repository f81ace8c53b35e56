#include "dispatch/linear.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "base/tensors.h"
#include "base/torch_versions.h"
#include "tensor/operands.h"

namespace eagerlayout {
namespace {

namespace autograd = torch::autograd;

at::Tensor untracked_transpose(const at::Tensor& matrix) {
  const IntArrayRef sizes = matrix.sizes(), strides = matrix.strides();
  return untracked_view(matrix, {{sizes[1], sizes[0]}, {strides[1], strides[0]}});
}

bool has_row_major_strides(const at::Tensor& tensor) {
  return tensor.strides().equals(row_major_strides(tensor.sizes()));
}

// Torch's test for whether a matmul's operand gets its gradient in column-major order.
bool is_column_major(const at::Tensor& matrix) {
  return matrix.strides()[0] == 1 && matrix.strides()[1] == matrix.sizes()[0];
}

bool will_be_computed(const at::Tensor& tensor) {
  const Lock lock;
  return is_pending(tensor);
}

bool has_no_derivative(const at::Tensor& tensor) {
  const autograd::AutogradMeta* meta = autograd::impl::get_autograd_meta(tensor);
  return meta && only_raises(meta->grad_fn_.get());
}

// The gradients of `rows @ columns + bias`, where `rows` is the flattened input and `columns` the transposed
// weight.
struct LinearGradients {
  enum Argument { kInput, kWeight, kBias, kCount };

  autograd::variable_list
  of(const at::Tensor& output_gradient, const at::Tensor& rows, const at::Tensor& columns) const {
    autograd::variable_list results(kCount);
    if (!output_gradient.defined()) {
      return results;
    }
    const c10::SymInt width = output_gradient.sym_size(-1);
    const at::Tensor gradient = output_gradient.dim() == 2
        ? output_gradient
        : reshape(output_gradient, {output_gradient.sym_numel() / width, width});
    const auto of_input = [&] {
      if (wanted[kInput]) {
        at::Tensor flat =
            rows_are_column_major ? t(at::mm(columns, t(gradient))) : at::mm(gradient, t(columns));
        results[kInput] = input_sizes.size() == 2 ? std::move(flat) : reshape(flat, input_sizes);
      }
    };
    const auto of_weight = [&] {
      if (wanted[kWeight]) {
        results[kWeight] =
            columns_are_column_major ? at::mm(t(gradient), rows) : t(at::mm(t(rows), gradient));
      }
    };
    // As a waiting sum, the bias's gradient joins the kernel that computes the output's.
    if (wanted[kBias] && !is_tracked && will_be_computed(gradient)) {
      results[kBias] = gradient.sum(0);
    }
    // In the order of torch's derivatives of `addmm` and `mm`.
    has_bias ? (of_input(), of_weight()) : (of_weight(), of_input());
    if (wanted[kBias] && !results[kBias].defined()) {
      results[kBias] = gradient.sum(0);
    }
    return results;
  }

  at::Tensor t(const at::Tensor& matrix) const {
    return is_tracked ? matrix.t() : untracked_transpose(matrix);
  }

  at::Tensor reshape(const at::Tensor& tensor, c10::SymIntArrayRef sizes) const {
    if (is_tracked || !has_row_major_strides(tensor)) {
      return tensor.reshape_symint(sizes);
    }
    const IntArrayRef concrete = c10::asIntArrayRefUnchecked(sizes);
    return untracked_view(tensor, {concrete, row_major_strides(concrete)});
  }

  c10::SymIntArrayRef input_sizes;
  std::array<bool, kCount> wanted;
  bool has_bias, rows_are_column_major, columns_are_column_major;
  // Whether views go through the dispatcher.
  bool is_tracked = true;
};

class LinearBackward final : public autograd::Node {
 public:
  using enum LinearGradients::Argument;

  // Saves the operands that the gradients need. The edges must be set.
  void save(IntArrayRef input_sizes, const at::Tensor& rows, const at::Tensor& columns, bool has_bias) {
    input_sizes_.assign(input_sizes.begin(), input_sizes.end());
    has_bias_ = has_bias;
    rows_are_column_major_ = is_column_major(rows);
    columns_are_column_major_ = is_column_major(columns);
    // The interceptor and saved-tensor hooks look at whether an operand requires grad. No gradient passes
    // along these edges: see with_history().
    if (should_compute_output(kInput) && !rows.requires_grad()) {
      autograd::impl::set_gradient_edge(rows, next_edge(kInput));
    }
    if (should_compute_output(kWeight)) {
      autograd::impl::set_gradient_edge(columns, next_edge(kWeight));
    }
    for (const auto operand : saving_order()) {
      if (should_compute_output(operand == kInput ? kWeight : kInput)) {
        saved_[operand] = autograd::SavedVariable(operand == kInput ? rows : columns, /*is_output=*/false);
      }
    }
  }

  std::string name() const override {
    return "LinearBackward";
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (autograd::SavedVariable& operand : saved_) {
      operand.reset_data();
    }
  }

  void compiled_args(autograd::CompiledNodeArgs& args) const override {
    for (const autograd::SavedVariable& operand : saved_) {
      args.collect(operand, /*is_output=*/false);
    }
    args.collect(c10::SymIntArrayRef(input_sizes_));
    for (const bool flag : {has_bias_, rows_are_column_major_, columns_are_column_major_}) {
      args.collect(flag);
    }
  }

  autograd::variable_list apply_with_saved(
      const autograd::variable_list& gradients,
      autograd::SwapSavedVariables& swap) override;

 private:
  // The order in which torch's nodes for `addmm` and `mm` save and unpack their operands.
  std::array<LinearGradients::Argument, 2> saving_order() const {
    return has_bias_ ? std::array{kInput, kWeight} : std::array{kWeight, kInput};
  }

  LinearGradients formula() const {
    const auto wants = [&](size_t argument) { return task_should_compute_output(argument); };
    return {
        input_sizes_,
        {wants(kInput), wants(kWeight), wants(kBias)},
        has_bias_,
        rows_are_column_major_,
        columns_are_column_major_};
  }

  // A saved operand as a differentiable function of the argument that it views.
  at::Tensor with_history(const at::Tensor& operand, LinearGradients::Argument argument) const {
    if (!operand.defined() || !should_compute_output(argument)) {
      return operand;
    }
    const at::Tensor data = operand.detach();
    const at::Tensor source = (argument == kInput ? data.reshape_symint(input_sizes_) : data.t()).detach();
    autograd::impl::set_gradient_edge(source, next_edge(argument));
    return argument == kInput ? source.reshape(operand.sizes()) : source.t();
  }

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    const std::lock_guard lock(mutex_);
    at::Tensor operands[2];
    for (const auto operand : saving_order()) {
      operands[operand] = saved_[operand].unpack();
    }
    const auto& [rows, columns] = operands;
    LinearGradients gradients_of = formula();
    if (c10::GradMode::is_enabled()) {
      return as_views(
          gradients_of.of(gradients[0], with_history(rows, kInput), with_history(columns, kWeight)));
    }
    // An unpack hook may return any tensor.
    const auto is_usual = [](const at::Tensor& tensor) {
      return is_ordinary(tensor) && !is_differentiated(tensor);
    };
    const auto is_usual_operand = [&](const at::Tensor& operand) {
      return !operand.defined() || (is_usual(operand) && operand.dim() == 2);
    };
    std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
    if (gradients[0].defined() && is_usual(gradients[0]) && std::ranges::all_of(operands, is_usual_operand) &&
        shortcut_policy()) {
      gradients_of.is_tracked = false;
      below_autograd.emplace();
    }
    autograd::variable_list results = gradients_of.of(gradients[0], rows, columns);
    below_autograd.reset();
    return as_views(std::move(results));
  }

  // Torch's nodes make these gradients as views, on which autograd forbids some in-place ops. That shows only
  // if the pass returns them, as `autograd.grad` does.
  autograd::variable_list as_views(autograd::variable_list results) const {
    const auto* chosen_nodes = autograd::get_current_graph_task_exec_info();
    if (!chosen_nodes || chosen_nodes->empty()) {
      return results;
    }
    for (const auto argument : {kInput, kWeight, kBias}) {
      at::Tensor& result = results[argument];
      const bool is_view = argument != kInput || input_sizes_.size() > 2 || rows_are_column_major_;
      if (is_view && result.defined() && is_ordinary(result) && !result.is_view()) {
        result = result.alias();
      }
    }
    return results;
  }

  // The rows and the columns.
  autograd::SavedVariable saved_[2];
  c10::SymDimVector input_sizes_;
  bool has_bias_, rows_are_column_major_, columns_are_column_major_;
};

// Compiled autograd puts a call of a pure function in its graph, with the node's state as arguments.
autograd::variable_list LinearBackward::apply_with_saved(
    const autograd::variable_list& gradients,
    autograd::SwapSavedVariables& swap) {
  namespace dynamo = torch::dynamo::autograd;
  using Sizes = std::vector<c10::SymInt>;
  using Flags = std::array<bool, 3>;
  const auto function = [](const autograd::variable_list& gradients, const autograd::ivalue_list& values) {
    dynamo::PackedArgs arguments(values);
    const auto rows = arguments.unpack<at::Tensor>(), columns = arguments.unpack<at::Tensor>();
    const auto sizes = arguments.unpack<Sizes>();
    const auto wanted = arguments.unpack<Flags>(), flags = arguments.unpack<Flags>();
    return LinearGradients{sizes, wanted, flags[0], flags[1], flags[2]}.of(gradients[0], rows, columns);
  };
  const auto& compiler = dynamo::getPyCompilerInterface();
  // Protected by the GIL.
  static bool is_bound = false;
  if (!std::exchange(is_bound, true)) {
    const at::TypePtr tensor = dynamo::IValuePacker<at::Tensor>::packed_type(),
                      flags = dynamo::IValuePacker<Flags>::packed_type();
    compiler->bind_function(
        swap.get_py_compiler(),
        name(),
        function,
        {tensor, tensor, dynamo::IValuePacker<Sizes>::packed_type(), flags, flags});
  }
  dynamo::PackedArgs arguments;
  for (autograd::SavedVariable& operand : saved_) {
    swap.before(operand);
    arguments.pack(operand.unpack());
  }
  swap.before(input_sizes_);
  arguments.pack(Sizes(input_sizes_.begin(), input_sizes_.end()));
  arguments.pack(formula().wanted);
  arguments.pack(Flags{has_bias_, rows_are_column_major_, columns_are_column_major_});
  autograd::variable_list results = compiler->call_function(
      swap.get_py_compiler(),
      "apply_functional",
      name(),
      gradients,
      arguments.vec(),
      dynamo::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
          dynamo::get_input_metadata(next_edges())));
  for (autograd::SavedVariable& operand : saved_) {
    swap.after(operand);
  }
  swap.after(input_sizes_);
  return results;
}

} // namespace

MaybeTensor run_linear(
    c10::DispatchKeySet keys,
    const at::Tensor& input,
    const at::Tensor& weight,
    const MaybeTensor& bias) {
  const bool needs_grad = autograd::compute_requires_grad(input, weight, bias);
  const auto is_fit = [&](const at::Tensor& tensor) {
    return is_representable(tensor) && !tensor._fw_grad(0).defined() &&
        !(needs_grad && (tensor.is_inference() || has_no_derivative(tensor)));
  };
  if (!autograd_is_next(keys) || !is_fit(weight) || weight.dim() != 2 ||
      (bias && !(is_fit(*bias) && bias->is_contiguous())) || !is_fit(input) || input.dim() < 2 ||
      input.size(-1) != weight.size(1) || input.dtype() != weight.dtype() ||
      (input.dim() > 2 && !has_row_major_strides(input))) {
    return std::nullopt;
  }
  // In a double backward, torch adds the weight's two gradients while they are transposed. That gives a
  // size-1 dimension another stride.
  if (needs_grad && weight.requires_grad() && (weight.size(0) == 1 || weight.size(1) == 1)) {
    return std::nullopt;
  }
  const Policy* policy = shortcut_policy();
  if (!policy ||
      (needs_grad &&
       (!may_merge_nodes(*policy) || !keys.has_any(c10::autograd_dispatch_keyset) ||
        keys.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode)))) {
    return std::nullopt;
  }
  const int64_t width = weight.size(0), depth = weight.size(1);
  const at::Tensor rows =
      input.dim() == 2 ? input : untracked_view(input, {{input.numel() / depth, depth}, {depth, 1}});
  const at::Tensor columns = untracked_transpose(weight);
  decltype(make_autograd_node<LinearBackward>()) node;
  if (needs_grad) {
    node = make_autograd_node<LinearBackward>();
    node->set_next_edges(autograd::collect_next_edges(input, weight, bias));
    node->save(input.sizes(), rows, columns, bias.has_value());
  }
  at::Tensor product = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return bias ? at::addmm(*bias, rows, columns) : at::mm(rows, columns);
  }();
  Dims sizes(input.sizes());
  sizes.back() = width;
  const bool returns_view = input.dim() > 2 && bias && kBiasedLinearReturnsView;
  if (input.dim() > 2 && !returns_view) {
    product = untracked_view(product, {sizes, row_major_strides(sizes)});
  }
  if (node) {
    autograd::set_history(product, node);
  }
  return returns_view ? product.view(sizes) : product;
}

bool is_linear_backward(const autograd::Node& node) {
  return &typeid(node) == &typeid(LinearBackward);
}

} // namespace eagerlayout
