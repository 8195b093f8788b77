// How a call fails: a status, and a message kept for the calling thread.
#pragma once

#include <stdarg.h>
#include <stdio.h>

// Returns from the enclosing function unless the step succeeded.
#define CUTGEN_TRY(step)                               \
  do {                                                 \
    if (Status const status_ = (step)) return status_; \
  } while (false)

namespace cutgen::runtime {
namespace {

// As the library's header numbers them.
enum Status { kOk, kRefused, kNeedsWorkspace, kNoDriver, kWrongChip, kFailed };

thread_local char last_error[640];

__attribute__((cold, format(printf, 2, 3))) Status fail(Status status, char const* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

}  // namespace
}  // namespace cutgen::runtime
