// All that the tape knows of a framework. A front end implements these, and so do the tests.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "remate/graph.hpp"

namespace remate::tape {

// A hash that is the same in every process, since costs are stored under it.
using Key = std::uint64_t;

constexpr Key mix(Key key, Key more) {
  key = (key ^ more ^ 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
  return (key ^ (key >> 29)) + (more << 17);
}

constexpr Key key_of(std::string_view text) {
  Key key = text.size();
  for (const char letter : text) key = mix(key, static_cast<unsigned char>(letter));
  return key;
}

class Interface {
 public:
  virtual ~Interface() = default;
};

class Offloaded;

// Owns a reference to a storage, and so keeps its memory alive.
class Buffer : public Interface {
 public:
  virtual Bytes size() const = 0;
  // Whether any tensor still uses the storage.
  virtual bool is_shared() const = 0;
  virtual std::shared_ptr<Buffer> clone() const = 0;
  virtual Key digest() const = 0;

  std::shared_ptr<Offloaded> offloaded;  // set once a plan has moved the storage
};
using BufferPtr = std::shared_ptr<Buffer>;

// Refers to a storage without keeping it.
class Storage : public Interface {
 public:
  virtual bool is_alive() const = 0;
  // Returns null once the storage has died.
  virtual BufferPtr hold() const = 0;
};

// Notices a write that raised a tensor's version counter, without keeping the tensor's memory.
class Watch : public Interface {
 public:
  virtual bool has_changed() const = 0;
};
using WatchPtr = std::shared_ptr<const Watch>;

// Identifies a storage while it lives. A new storage may get the id of a dead one.
using StorageId = const void*;

// A shape or strides. A few are stored inline, or allocating them would dominate recording a call.
class Dimensions {
 public:
  Dimensions() = default;
  explicit Dimensions(std::size_t count) : size_(count), many_(count > few ? count : 0) {}

  std::size_t size() const { return size_; }
  const std::int64_t* begin() const { return size_ > few ? many_.data() : few_.data(); }
  const std::int64_t* end() const { return begin() + size_; }
  std::int64_t operator[](std::size_t at) const { return begin()[at]; }
  void set(std::size_t at, std::int64_t value) { (size_ > few ? many_[at] : few_[at]) = value; }
  bool operator==(const Dimensions&) const = default;

 private:
  static constexpr std::size_t few = 5;

  std::size_t size_ = 0;
  std::array<std::int64_t, few> few_{};
  std::vector<std::int64_t> many_;
};

// Where a tensor lies in its storage.
struct Place {
  Dimensions shape;
  Dimensions strides;
  std::int64_t offset = 0;
  Key type = 0;  // a hash of the element type and the device

  bool operator==(const Place&) const = default;
};

// A dense tensor. This object is valid only during one call.
class Tensor : public Interface {
 public:
  virtual Bytes storage_bytes() const = 0;
  virtual BufferPtr hold() const = 0;
  virtual std::shared_ptr<const Storage> follow() const = 0;
  // The watch on a weight may keep its memory, which is cheaper.
  virtual WatchPtr watch(bool is_weight) const = 0;

  StorageId storage = nullptr;
  Place place;
  Bytes bytes = 0;  // of its own elements
  bool is_parameter = false;
  bool needs_gradient = false;
  bool is_boolean = false;
  bool is_continuous = false;
};

// Runs a recorded call again, with the same results and no other effect.
class Kernel : public Interface {
 public:
  // Takes a buffer for each of the call's inputs, and returns one for each of its outputs.
  virtual std::vector<BufferPtr> run(std::span<const BufferPtr> inputs) const = 0;
};

}  // namespace remate::tape
