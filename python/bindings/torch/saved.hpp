// The Python objects of a tape, its passes and its saved tensors.
#pragma once

#include "tape/recorder.hpp"
#include "tensors.hpp"

namespace remate::python {

struct BoundTape {
  std::shared_ptr<tape::Tape> core;
};

struct BoundPass {
  tape::PassPtr core;
};

class TorchSaved : public tape::Saved {
 public:
  // Autograd does not check saved tensors for in-place writes under hooks, so this class does.
  enum class Check : std::uint8_t { never, when_needed, always };

  // `follow` refers to the tensor through a recording tape. Otherwise `keep` holds the tensor.
  void follow(const TorchTensor& seen, Check check);
  void keep(nb::handle tensor);
  void arm() override;
  void give_up_tensor() override;
  nb::object unpack();
  // Like `unpack`, for a backward that is itself recorded.
  nb::object recall(tape::Recorder& recorder);

  // Autograd's graph keeps the tape and the pass alive through these references.
  nb::object tape_object, pass_object;
  tape::Place place;

 private:
  void check_version() const;
  void reach_stage() const;

  nb::object tensor_;     // a weight, or any tensor while the tape is not recording
  nb::object reference_;  // weak, to a tensor that has no watch yet
  std::optional<std::int64_t> version_;
  tape::WatchPtr watch_;
};

}  // namespace remate::python
