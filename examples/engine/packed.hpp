// Reads a safetensors file that `cutgen pack` wrote. Its header has no spaces and no escapes, so a search finds a key.
#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

class PackedFile {
 public:
  explicit PackedFile(std::string const& path) : path_(path), file_(path, std::ios::binary) {
    uint64_t length = 0;
    if (!file_.read(reinterpret_cast<char*>(&length), sizeof length) || length > kMostHeaderBytes) fail("cannot be read");
    header_.resize(length);
    if (!file_.read(&header_[0], length)) fail("ends within its header");
  }

  std::string metadata(std::string const& key) const {
    size_t const first = after('"' + key + "\":\"");
    return header_.substr(first, header_.find('"', first) - first);
  }

  std::vector<char> tensor(std::string const& name, size_t bytes) {
    size_t const offsets = after("\"data_offsets\":[", after('"' + name + "\":"));
    std::vector<char> values(bytes);
    file_.seekg(sizeof(uint64_t) + header_.size() + std::stoull(header_.substr(offsets, 20)));
    if (!file_.read(values.data(), bytes)) fail("ends before " + name + " does");
    return values;
  }

 private:
  static constexpr uint64_t kMostHeaderBytes = 100000000;
  std::string path_, header_;
  std::ifstream file_;

  [[noreturn]] void fail(std::string const& why) const {
    throw std::runtime_error(path_ + " " + why + ". Give a file that `cutgen pack` wrote.");
  }

  size_t after(std::string const& text, size_t from = 0) const {
    size_t const found = header_.find(text, from);
    if (found == std::string::npos) fail("has no " + text);
    return found + text.size();
  }
};
