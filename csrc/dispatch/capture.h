// The program's CUDA graph captures, which record our kernels as they do ATen's.
//
// Invariant: a graph shares no memory with other work but that of plain tensors, since a replay passes no
// barrier. So lazy tensors become plain when a capture begins and when it ends, and a capture has its own
// copies of cached weights.
#pragma once

#include "device/lane.h"

namespace eagerlayout {

// Issues all earlier work on the GPUs, and waits for it.
void before_capture();
// Takes on the capture that has just begun on the current stream.
CaptureId begin_capture();

// Records the work that is still deferred, just before the capture ends. If this raises, the graph is
// incomplete. A graph may refresh weights that only its warm-up used, and that the program therefore need not
// keep. Returns their storages, which must live as long as the graph.
std::vector<c10::Storage> end_capture(CaptureId id);

// Issues the work that a graph, about to be launched on the current stream, must follow.
void before_replay();

// With a graph's handle, the program can launch the graph unseen, and nothing says which memory it writes. So
// from now on no op on a GPU defers its read of a plain tensor.
void before_graph_handle();

} // namespace eagerlayout
