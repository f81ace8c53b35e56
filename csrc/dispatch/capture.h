// The program's CUDA graph captures, which record our kernels as they do ATen's.
//
// Invariant: no value is pending, lazy or cached across either edge of a capture. A replay passes no barrier,
// so all that it shares with other work is the memory of plain tensors.
#pragma once

#include "device/lane.h"

namespace eagerlayout {

// Just before a capture begins, and just after it has on the current stream.
void before_capture();
CaptureId begin_capture();

// Just before it ends. Returns the storages that the graph reads and eager's would not, which must be kept
// alive for as long as the graph is. If this raises, the graph is incomplete.
std::vector<c10::Storage> end_capture(CaptureId id);

// Before a graph is launched on the current stream.
void before_replay();

// Once it has a graph's handle, the program can launch the graph unseen, and nothing says which memory the
// graph writes.
void before_graph_handle();

} // namespace eagerlayout
