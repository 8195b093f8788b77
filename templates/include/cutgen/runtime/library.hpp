// The calls of an exported library: find the context, pick the kernel for M, plan, and queue the steps.
#pragma once

#include <cutgen/runtime/context.hpp>

namespace cutgen::runtime {
namespace {

Row const& row_for(Operation const& operation, List<Row> const& rows, uint64_t const* sizes) {
  int64_t m = 1;
  for (int i = 0; i < operation.sizes; ++i) {
    if (operation.factors_of_m >> i & 1 && __builtin_mul_overflow(m, int64_t(sizes[i]), &m)) m = INT64_MAX;
    if (operation.divisor_of_m >> i & 1 && m > 0 && int64_t(sizes[i]) > 0) m = (m - 1) / int64_t(sizes[i]) + 1;
  }
  Row const* row = rows.begin();
  while (row + 1 != rows.end() && row[1].first_m <= m) ++row;
  return *row;
}

Status launch(cutgen_step& step, Handle function, Handle stream) {
  LaunchAttribute attributes[2];
  LaunchConfig config{{step.grid[0], step.grid[1], step.grid[2]},
                      {step.block[0], step.block[1], step.block[2]},
                      step.smem_bytes,
                      stream,
                      attributes,
                      0};
  if (step.cluster[0] * step.cluster[1] * step.cluster[2] > 1) {
    attributes[config.attribute_count++] = {kClusterDimension, {step.cluster[0], step.cluster[1], step.cluster[2]}};
  }
  if (step.pdl) attributes[config.attribute_count++] = {kDependentLaunch, {1}};
  void* parameters[]{step.params};
  return checked(driver.cuLaunchKernelEx(&config, function, parameters, nullptr), "the launch");
}

// How a step calls an operation. A lone call has none of these.
enum Manner {
  kOnlyChecks = 1,    // nothing is queued
  kOrdinary = 2,      // no dependent launch, so all that came before it has ended
  kInStep = 4,        // the step's rows serve, and no kernel in flight writes the weights
  kAnySequences = 8,  // a workspace's size also serves the same tokens in fewer sequences
};

template <class Tables> class Library {
  using Loaded = Context<Tables>;
  using CallKey = Key<Tables::kMostBytes>;
  using Claim = typename RecentPlans<CallKey>::Claim;

 public:
  static Status init(int device) {
    CUTGEN_TRY(start_driver());
    Scope scope;
    CUTGEN_TRY(device == -1 ? scope.enter_stream(nullptr, nullptr) : scope.enter_device(device));
    Loaded* context;
    return Loaded::find(scope, context);
  }

  static Status run(int index, void const* given, void* workspace, size_t workspace_bytes, Handle stream,
                    int manner = 0) {
    Call call(index, manner);
    CUTGEN_TRY(call.begin(given, workspace, workspace_bytes, stream));
    Claim const recent(call.context->recent, call.key);
    if (!recent || !(recent->key == call.key)) return plan_and_run(call, workspace, workspace_bytes, stream, recent);
    return manner & kOnlyChecks ? kOk : launch(recent->step, recent->function, stream);
  }

  static Status workspace_size(int index, void const* given, size_t* bytes, Handle stream, int manner = 0) {
    Call call(index, manner);
    if (!bytes) return fail(kRefused, "%s: bytes is a null pointer.", call.operation.name);
    *bytes = 0;
    CUTGEN_TRY(call.begin(given, nullptr, 0, stream));
    // A buffer or a scalar that is still to come stands in as an aligned address, far from all the others.
    for (int i = 0; i < call.operation.arguments.size; ++i) {
      uint64_t& address = call.key.address(call.operation, i);
      bool const has_value = call.operation.arguments.items[i].may_be_a_value && !call.key.is_unset(call.operation, i);
      if (!address && !has_value) address = uint64_t(i + 1) << 57;
    }
    for (Row const& row : call.rows()) {
      if (&row != &call.row() && !(manner & kAnySequences && call.operation.divisor_of_m)) continue;
      cutgen_device facts = call.context->kernels[row.kernel].facts;
      facts.encode_tensor_map = reinterpret_cast<void*>(+[] { return 0; });  // nothing will be launched
      cutgen_plan plan;
      plan.workspace = nullptr, plan.workspace_capacity = 0;
      if (call.plan(row, facts, plan) == CUTGEN_REFUSED) return call.refuse(kRefused, plan);
      if (plan.workspace_bytes > *bytes) *bytes = plan.workspace_bytes;
    }
    return kOk;
  }

  // Fewer tokens can need more, with another kernel or a deeper split of K, so this plans a call for every count.
  template <class Arguments>
  static Status workspace_size_up_to(int index, Arguments const* given, int64_t Arguments::* tokens, size_t* bytes,
                                     Handle stream) {
    CUTGEN_TRY(workspace_size(index, given, bytes, stream, kAnySequences));
    for (Arguments fewer = *given; --(fewer.*tokens) > 0;) {
      size_t needed;
      CUTGEN_TRY(workspace_size(index, &fewer, &needed, stream, kAnySequences));
      if (needed > *bytes) *bytes = needed;
    }
    return kOk;
  }

 private:
  struct Call {
    int const index, manner;
    Operation const& operation;
    CallKey key;
    Scope scope;
    Loaded* context;

    Call(int index, int manner) : index(index), manner(manner), operation(Tables::kOperations[index]) {}

    Status begin(void const* given, void* workspace, size_t workspace_bytes, Handle stream) {
      if (!given) return fail(kRefused, "%s: args is a null pointer.", operation.name);
      key.set(uint64_t(manner & ~kOnlyChecks) << 32 | index, operation, given, workspace, workspace_bytes);
      CUTGEN_TRY(start_driver());
      CUTGEN_TRY(scope.enter_stream(stream, data(0)));
      CUTGEN_TRY(Loaded::find(scope, context));
      return context->routes[index] ? kOk : context->chip.refuse(operation);
    }

    void const* data(int argument) { return reinterpret_cast<void const*>(key.address(operation, argument)); }

    List<Row> const& rows() const {
      return manner & kInStep ? context->routes[index]->step_rows : context->routes[index]->rows;
    }

    Row const& row() const { return row_for(operation, rows(), key.arguments()); }

    int plan(Row const& row, cutgen_device const& facts, cutgen_plan& plan) const {
      cutgen_launch launch = row.launch;
      if (manner & kOrdinary) launch.pdl = 0;
      if (manner & kInStep) launch.constant_b = 1;
      return Loaded::planners[row.kernel].make_plan(key.arguments(), &launch, &facts, &plan);
    }

    // A kernel that touched memory out of its reach would end the whole context.
    Status check_place(char const* name, void const* pointer, Handle stream) const {
      if (!pointer || context->pages.has(pointer)) return kOk;
      Chip const& chip = context->chip;
      Place const place(pointer);
      if (place.is_on_a_gpu() && place.device != chip.device) {
        return fail(kRefused, "%s: %s is on GPU %d, and the stream is on GPU %d. Pass a stream of that GPU.",
                    operation.name, name, place.device, chip.device);
      }
      if (place.is_on_a_gpu()) context->pages.add(pointer);
      if (place.type || chip.reads_pageable_memory) return kOk;
      int is_capturing = 0;  // what a graph allocates has no place until the graph runs
      if (driver.cuStreamIsCapturing(stream, &is_capturing) || is_capturing) return kOk;
      return fail(kRefused, "%s: %s is not memory that the GPU can reach. Copy it to the GPU.", operation.name, name);
    }

    Status refuse(Status status, cutgen_plan const& plan) const {
      return fail(status, "%s: %s.", operation.name, plan.message);
    }
  };

  // Out of line, so that a repeated call does not pay for the plan's stack.
  __attribute__((noinline)) static Status plan_and_run(Call& call, void* workspace, size_t workspace_bytes,
                                                       Handle stream, Claim const& recent) {
    List<Argument> const& arguments = call.operation.arguments;
    for (int i = 0; i < arguments.size; ++i) {
      if (!call.key.is_unset(call.operation, i)) continue;
      return fail(kRefused, "%s: %s is not set. Give its value, or its address on the GPU as data.",
                  call.operation.name, arguments.items[i].name);
    }
    Row const& row = call.row();
    auto const& loaded = call.context->kernels[row.kernel];
    cutgen_plan plan;
    plan.workspace = workspace, plan.workspace_capacity = workspace_bytes;
    if (int const status = call.plan(row, loaded.facts, plan)) {
      return call.refuse(status == CUTGEN_NEEDS_WORKSPACE ? kNeedsWorkspace : kRefused, plan);
    }
    if (!plan.step_count) return kOk;
    for (int i = 0; i < arguments.size; ++i) {
      CUTGEN_TRY(call.check_place(arguments.items[i].name, call.data(i), stream));
    }
    CUTGEN_TRY(call.check_place("the workspace", plan.workspace_bytes ? workspace : nullptr, stream));

    for (int i = 0; i < plan.step_count; ++i) {
      cutgen_step& step = plan.steps[i];
      if (step.kind == CUTGEN_STEP_CLEAR) {
        if (call.manner & kOnlyChecks) continue;
        char* const start = static_cast<char*>(workspace) + step.clear_offset;
        CUTGEN_TRY(checked(driver.cuMemsetD8Async(start, 0, step.clear_bytes, stream), "clearing the workspace"));
        continue;
      }
      Handle const function = loaded.functions[entry_of(Tables::kKernels[row.kernel], step)];
      if (!(call.manner & kOnlyChecks)) CUTGEN_TRY(launch(step, function, stream));
      if (recent && plan.step_count == 1) {
        recent->key = call.key, recent->function = function;
        memcpy(&recent->step, &step, offsetof(cutgen_step, params) + step.param_bytes);
      }
    }
    return kOk;
  }

  static int entry_of(Kernel const& kernel, cutgen_step const& step) {
    int entry = 0;
    while (entry + 1 < kernel.entries.size && strcmp(kernel.entries.items[entry], step.entry)) ++entry;
    return entry;
  }
};

}  // namespace
}  // namespace cutgen::runtime
