#include "dispatch/serial_pass.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <queue>

#include "base/state.h"
#include "device/lane.h"
#include "dispatch/shortcuts.h"

namespace eagerlayout {
namespace {

namespace autograd = torch::autograd;

// Whether the engine would run the node on `stream`, and sum its gradients there.
bool is_on(const autograd::Node& node, c10::Stream stream) {
  for (uint32_t input = 0; input < node.num_inputs(); ++input) {
    const autograd::InputMetadata& metadata = node.input_metadata(input);
    if (!metadata.was_default_constructed() && metadata.stream() != stream) {
      return false;
    }
  }
  return true;
}

// As the engine does under any dispatch mode. `add` takes a sparse tensor only on the right of a dense one.
void accumulate(at::Tensor& sum, at::Tensor gradient) {
  if (!sum.defined()) {
    sum = std::move(gradient);
  } else if (gradient.defined()) {
    sum = sum.is_sparse() || sum.is_sparse_csr() ? gradient + sum : sum + gradient;
  }
}

autograd::variable_list run_node(autograd::Node& node, autograd::variable_list inputs, bool keeps_graph) {
  for (const auto& [position, retain] : node.retains_grad_hooks()) {
    inputs = (*retain)(inputs);
  }
  if (!keeps_graph) {
    node.will_release_variables();
  }
  autograd::variable_list outputs = node(std::move(inputs));
  autograd::validate_outputs(node.next_edges(), outputs, [&](const std::string& problem) {
    return "Function " + node.name() + " returned an " + problem;
  });
  if (!keeps_graph) {
    node.release_variables();
  }
  return outputs;
}

struct SerialPass final : autograd::Node {
  std::string name() const override {
    return "SerialPass";
  }

  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    const bool keeps_graph = autograd::get_current_graph_task_keep_graph();
    std::vector<autograd::variable_list> inputs(graph.vertices.size());
    // Sequence numbers and vertices. The newest node runs first. The leaves' nodes all have one number, and
    // take the engine's order only because the heap, like the engine's, compares nothing else.
    using Ready = std::pair<uint64_t, uint32_t>;
    const auto is_older = [](const Ready& a, const Ready& b) { return a.first < b.first; };
    std::priority_queue<Ready, std::vector<Ready>, decltype(is_older)> ready;
    const auto send = [&](at::Tensor& gradient, const autograd::Edge& edge, uint32_t target) {
      inputs[target].resize(edge.function->num_inputs());
      accumulate(inputs[target][edge.input_nr], std::move(gradient));
    };
    send(gradients[0], root, 0);
    for (ready.emplace(0, 0); !ready.empty();) {
      const uint32_t vertex = ready.top().second;
      ready.pop();
      running = graph.vertices[vertex].node;
      autograd::variable_list outputs = run_node(*running, std::move(inputs[vertex]), keeps_graph);
      for (size_t output = 0; output < outputs.size(); ++output) {
        if (const autograd::Edge& edge = running->next_edge(output); edge.is_valid()) {
          const uint32_t target = graph.targets[graph.vertices[vertex].first_edge + output];
          send(outputs[output], edge, target);
          if (--graph.vertices[target].dependencies == 0) {
            ready.emplace(edge.function->sequence_nr(), target);
          }
        }
      }
    }
    return {};
  }

  autograd::Edge root;
  BackwardGraph graph;
  autograd::Node* running = nullptr;
};

} // namespace

std::optional<BackwardGraph> BackwardGraph::walk(
    c10::ArrayRef<autograd::Node*> roots,
    c10::function_ref<bool(autograd::Node&)> accepts) {
  BackwardGraph graph;
  ska::flat_hash_map<autograd::Node*, uint32_t> indices;
  const auto index_of = [&](autograd::Node* node) {
    const auto [found, is_new] = indices.emplace(node, graph.vertices.size());
    if (is_new) {
      graph.vertices.push_back({node});
    }
    return found->second;
  };
  std::ranges::for_each(roots, index_of);
  for (size_t vertex = 0; vertex < graph.vertices.size(); ++vertex) {
    autograd::Node& node = *graph.vertices[vertex].node;
    if (!accepts(node)) {
      return std::nullopt;
    }
    graph.vertices[vertex].first_edge = graph.targets.size();
    for (const autograd::Edge& edge : node.next_edges()) {
      const uint32_t target = edge.is_valid() ? index_of(edge.function.get()) : 0;
      graph.targets.push_back(target);
      graph.vertices[target].dependencies += edge.is_valid();
    }
  }
  return graph;
}

at::Tensor as_serial_pass(const at::Tensor& root, BackwardGraph graph) {
  const auto is_fit = [stream = Lane::current(root.device()).stream](const BackwardGraph::Vertex& vertex) {
    return is_on(*vertex.node, stream);
  };
  // The engine checks each node's results in anomaly mode. A profiler, explain() and verify() name each node.
  const bool is_watched =
      autograd::AnomalyMode::is_enabled() || at::hasCallbacks() || process.reporting || process.verifying;
  if (is_watched || c10::InferenceMode::is_enabled() || !std::ranges::all_of(graph.vertices, is_fit)) {
    return {};
  }
  const auto pass = make_autograd_node<SerialPass>();
  pass->root = autograd::impl::gradient_edge(root);
  pass->graph = std::move(graph);
  at::Tensor stand_in = untracked_view(root, {root.sizes(), root.strides()});
  autograd::set_history(stand_in, pass);
  return stand_in;
}

bool is_serial_pass(const autograd::Node& node) {
  return &typeid(node) == &typeid(SerialPass);
}

autograd::Node* running_node() {
  autograd::Node* node = autograd::get_current_node().get();
  return node && is_serial_pass(*node) ? static_cast<SerialPass*>(node)->running : node;
}

} // namespace eagerlayout
