// Walks a kernel's groups of loops, and shares the work among torch's threads.
#pragma once

#include "vectors.h"

// Mirrors `KernelRuntime` in csrc/device/cpu_kernel.cpp.
struct Runtime {
  i64 threads;
  void (*run_tasks)(i64 count, void (*task)(const void* context, i64 number), const void* context);
  // Only before any task, since it may throw. The memory lasts until the kernel returns, and is aligned for
  // any vector.
  void* (*allocate)(Runtime& runtime, i64 bytes);
};

// ATen's grain size: a smaller task takes less time than waking a thread for it.
constexpr i64 kTaskElements = 1 << 15;
// A transposing kernel covers this many steps of r for all of x, so that its tiles stay in the L1 cache.
constexpr i64 kTileSteps = 128 / kLanes;
// A column's accumulator stays in registers for this many rows. The hardware cannot predict that order, so
// the kernel prefetches the next block of rows.
constexpr i64 kColumnSteps = 16;
// A split reduction divides x, which needs no partial results, into parts of at least this many steps.
constexpr i64 kPartSteps = 64;

static INLINE i64 smaller(i64 a, i64 b) {
  return a < b ? a : b;
}

// Steps of a group. A step is one element or, in the group that vectors lie along, one vector.
struct Range {
  INLINE Range part(i64 number, i64 parts) const {
    return {begin + (end - begin) * number / parts, begin + (end - begin) * (number + 1) / parts};
  }

  i64 begin, end;
};

// A group of nested loops, innermost first. A run is one turn of the outer loops.
template <int kLoops, int kStep>
struct Group {
  // The sizes of all the loops but the outermost.
  template <class... Sizes>
  INLINE Group(i64 extent, Sizes... inner) : sizes{inner..., extent} {
    run_steps = (sizes[0] + kStep - 1) / kStep;
    steps = kLoops == 1 ? run_steps : extent / sizes[0] * run_steps;
  }
  INLINE Range all() const {
    return {0, steps};
  }

  i64 sizes[kLoops], run_steps, steps;
};

// Visits each run in a range of steps.
template <int kLoops, int kStep>
struct Runs {
  INLINE Runs(const Group<kLoops, kStep>& group, Range range)
      : group(group), step(range.begin), end(range.end) {
    if (kLoops > 1 && step > 0) {
      i64 run = step / group.run_steps;
      run_start = run * group.run_steps;
      flat = run * group.sizes[0];
      for (int loop = 1; loop < kLoops; ++loop) {
        index[loop] = run % group.sizes[loop];
        run /= group.sizes[loop];
      }
    }
  }
  INLINE explicit operator bool() const {
    return step < end;
  }
  // The innermost loop's bounds, in elements.
  INLINE i64 first() const {
    return (step - run_start) * kStep;
  }
  INLINE i64 last() const {
    return smaller((end - run_start) * kStep, group.sizes[0]);
  }
  INLINE void operator++() {
    if constexpr (kLoops == 1) {
      step = end;
    } else {
      step = run_start += group.run_steps;
      flat += group.sizes[0];
      carry<1>();
    }
  }
  template <int kLoop>
  INLINE void carry() {
    ++index[kLoop];
    if constexpr (kLoop + 1 < kLoops) {
      if (index[kLoop] == group.sizes[kLoop]) {
        index[kLoop] = 0;
        carry<kLoop + 1>();
      }
    }
  }

  const Group<kLoops, kStep>& group;
  i64 step, end;
  // Where this run starts: as a step, as the group's flat index, and in each outer loop.
  i64 run_start = 0, flat = 0, index[kLoops] = {};
};

static INLINE i64 tasks_for(const Runtime& runtime, i64 steps, i64 elements) {
  return smaller(smaller(runtime.threads, steps), (elements - 1) / kTaskElements + 1);
}

template <class Task>
static INLINE void run_tasks(const Runtime& runtime, i64 count, const Task& task) {
  const auto run_one = [](const void* context, i64 number) __attribute__((flatten)) {
    // No store can alias a local copy, so what it has captured may stay in registers.
    const Task copy = *static_cast<const Task*>(context);
    copy(number);
  };
  runtime.run_tasks(count, run_one, &task);
}

template <class T>
static INLINE T* allocate(Runtime& runtime, i64 count) {
  return static_cast<T*>(runtime.allocate(runtime, count * sizeof(T)));
}

// The tasks of a split reduction: one for each part of x and chunk of r. No chunk is empty.
struct Split {
  INLINE Split(const Runtime& runtime, i64 x_steps, i64 r_steps, i64 elements) {
    const i64 tasks = tasks_for(runtime, x_steps * r_steps, elements);
    parts = smaller(tasks, (x_steps - 1) / kPartSteps + 1);
    chunks = smaller(tasks / parts, r_steps);
  }

  i64 parts, chunks;
};
