// Recent one-launch plans and checked addresses, so that a repeated call costs little more than its launch.
#pragma once

#include <string.h>

#include <cutgen/runtime/driver.hpp>
#include <cutgen/runtime/table.hpp>

namespace cutgen::runtime {
namespace {

// All that decides a plan. It ends with the call's arguments, as a planner takes them, with their padding zeroed.
template <size_t kArgumentBytes> struct Key {
  static constexpr int kHeader = 3, kTensorWords = sizeof(cutgen_tensor) / 8, kValueWord = kTensorWords - 1;

  int size;
  uint64_t words[kHeader + kArgumentBytes / 8];

  void set(uint64_t kind, Operation const& operation, void const* given, void* workspace, size_t workspace_bytes) {
    words[0] = kind, words[1] = uintptr_t(workspace), words[2] = workspace_bytes;
    memcpy(words + kHeader, given, operation.bytes());
    size = kHeader + int(operation.bytes() / 8);
    for (int i = 0; i < operation.arguments.size; ++i) {
      memset(reinterpret_cast<char*>(&address(operation, i) + kValueWord) + sizeof(float), 0, 8 - sizeof(float));
    }
  }

  uint64_t const* arguments() const { return words + kHeader; }
  uint64_t& address(Operation const& operation, int i) { return words[kHeader + operation.sizes + i * kTensorWords]; }

  // Whether a scalar has neither an address nor a value.
  bool is_unset(Operation const& operation, int i) {
    uint64_t const* const tensor = &address(operation, i);
    return operation.arguments.items[i].may_be_a_value && !*tensor &&
           !memcmp(tensor + kValueWord, &kUnset, sizeof kUnset);
  }

  bool operator==(Key const& other) const { return size == other.size && !memcmp(words, other.words, 8 * size); }

  uint32_t hash() const {
    constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
    uint64_t mixed = 0;
    for (int i = 0; i < size; ++i) mixed = (mixed ^ mixed >> 29 ^ words[i]) * kGolden;
    return mixed >> 32;
  }
};

// All zeros is an empty table.
template <class Key> class RecentPlans {
 public:
  struct Entry {
    bool is_taken;
    Handle function;
    Key key;
    cutgen_step step;
  };

  // The key's entry, for one thread at a time. No thread ever waits: one that finds it taken plans afresh.
  class Claim {
    Entry* entry_;

   public:
    Claim(RecentPlans& plans, Key const& key) : entry_(&plans.entries_[key.hash() % kEntries]) {
      if (__atomic_test_and_set(&entry_->is_taken, __ATOMIC_ACQUIRE)) entry_ = nullptr;
    }
    ~Claim() {
      if (entry_) __atomic_clear(&entry_->is_taken, __ATOMIC_RELEASE);
    }
    explicit operator bool() const { return entry_; }
    Entry* operator->() const { return entry_; }
  };

 private:
  static constexpr int kEntries = 1024;  // several times the GEMMs in one pass of a large model
  Entry entries_[kEntries];
};

// Pages of the address space that were seen to be this GPU's memory. All zeros is an empty table.
class RecentPages {
  static constexpr int kPageBits = 21, kEntries = 4096;
  uintptr_t pages_[kEntries];

  static uintptr_t page_of(void const* pointer) { return uintptr_t(pointer) >> kPageBits; }

 public:
  bool has(void const* pointer) const {
    return __atomic_load_n(&pages_[page_of(pointer) % kEntries], __ATOMIC_RELAXED) == page_of(pointer) + 1;
  }
  void add(void const* pointer) {
    __atomic_store_n(&pages_[page_of(pointer) % kEntries], page_of(pointer) + 1, __ATOMIC_RELAXED);
  }
};

}  // namespace
}  // namespace cutgen::runtime
