// A call into ATen or another library, for operands of exact sizes and strides. Its first run shows what it
// returns and whether it raises, while the program waits. Later runs can then be queued, since the program
// gets results of known geometry whose memory comes later.
//
// Every run is on the launch thread, where the libraries keep their handles, workspaces and plans.
#pragma once

#include "device/block.h"

namespace eagerlayout {

// Whether a call's result has memory on the device that the call runs on.
inline bool is_device_result(const at::Tensor& tensor, c10::Device device) {
  return tensor.defined() && tensor.numel() > 0 && tensor.device() == device;
}

class PreparedCall {
 public:
  using Values = std::vector<c10::IValue>;
  // An in-place routine returns no values. Must not take the Lock.
  using Routine = std::function<Values()>;

  struct Result {
    // A tensor in new device memory, if `bytes` is not zero.
    size_t bytes = 0;
    ScalarType dtype = ScalarType::Undefined;
    Dims sizes = {}, strides = {};
    int64_t offset = 0;
    // Otherwise the value itself, which does not depend on the operands' data.
    c10::IValue constant = {};
  };

  // What the first run leaves for the program's thread.
  struct FirstRun {
    Values values;
    std::exception_ptr error;
    std::vector<c10::Warning> warnings;
    // Whether the host read an operand's data, on which the next run's errors or sizes could then depend.
    bool reads_data = false;
  };

  // `routine` reads `operands`, which own no memory, and are pointed at each run's data. If it draws
  // random numbers, it does so from `generator`.
  PreparedCall(std::vector<at::Tensor> operands, Routine routine, c10::Device device, at::Generator generator)
      : generator(std::move(generator)),
        operands_(std::move(operands)),
        routine_(std::move(routine)),
        device_(device) {}

  // Runs the routine, and moves each result's memory into the next of `blocks`. `arguments` are the operands'
  // addresses and then, if there is a generator, its seed and offset.
  void run(IntArrayRef arguments, c10::ArrayRef<Block*> blocks);

  // Takes the outcome of the first run, once that has been issued, and sets `results` from it.
  FirstRun learn();

  // Empty if a result cannot be made in advance: it aliases another tensor, for example.
  std::optional<std::vector<Result>> results;
  at::Generator generator;
  // How far a run moves the generator's offset.
  uint64_t draws = 0;

 private:
  void run_first();
  std::optional<Result> describe(const c10::IValue& value) const;

  const std::vector<at::Tensor> operands_;
  const Routine routine_;
  const c10::Device device_;
  std::unique_ptr<FirstRun> first_run_ = std::make_unique<FirstRun>();
};

} // namespace eagerlayout
