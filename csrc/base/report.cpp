#include "base/report.h"

#include "base/calls.h"
#include "base/state.h"

namespace eagerlayout {

void report(const char* kind, const std::string& detail, int64_t bytes) {
  PythonCall python;
  host().attr("report")(
      kind,
      thread_state.current_op ? c10::toString(thread_state.current_op->operator_name()) : "",
      detail,
      bytes);
}

const char* intern(const std::string& reason) {
  struct Reasons {
    std::mutex mutex;
    std::unordered_set<std::string> all;
  };
  Reasons& reasons = immortal<Reasons>();
  const std::lock_guard<std::mutex> lock(reasons.mutex);
  return reasons.all.insert(reason).first->c_str();
}

} // namespace eagerlayout
