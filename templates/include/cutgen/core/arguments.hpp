// The checks that a planner makes of any argument. Plain C++.
#pragma once

#include <cutgen/core/planner.hpp>
#include <cutgen/core/view.hpp>

namespace cutgen {

inline void check_memory(Planner& planner, char const* name, View const& view) {
  planner.require(view.data, "%s is a null pointer", name);
  planner.require(uintptr_t(view.data) % size_of(view.type) == 0, "%s must be aligned to its %d-byte elements", name,
                  size_of(view.type));
  planner.require(view.row_stride >= 0 && view.col_stride >= 0 && view.batch_stride >= 0,
                  "%s has a negative stride; pass a contiguous copy", name);
}

// Collects a call's outputs, and refuses any that overlaps another output or an input.
class Written {
 public:
  View add(Planner& planner, char const* name, View const& view) {
    check_memory(planner, name, view);
    planner.require(view.is_injective(), "%s's strides make its elements overlap; pass a contiguous tensor", name);
    for (int i = 0; i < count_; ++i) {
      planner.require(!views_[i].may_overlap(view), "%s overlaps %s; use another buffer", names_[i], name);
    }
    names_[count_] = name;
    return views_[count_++] = view;
  }

  // Checks an argument that is only read, and returns it.
  View check_input(Planner& planner, char const* name, View const& view) const {
    check_memory(planner, name, view);
    check_apart(planner, name, view);
    return view;
  }

  // An element of an M x N input is read before the same element of any output is written, so they may coincide.
  void check_apart(Planner& planner, char const* name, View const& view, bool may_coincide = false) const {
    for (int i = 0; i < count_; ++i) {
      if (may_coincide && view.same_elements(views_[i]) && view.cols == views_[i].cols) continue;
      planner.require(!views_[i].may_overlap(view),
                      "%s overlaps %s, which is read while %s is written; use another buffer", names_[i], name,
                      names_[i]);
    }
  }

 private:
  char const* names_[8];
  View views_[8];
  int count_ = 0;
};

}  // namespace cutgen
