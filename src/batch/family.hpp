// Bounds the shapes of a family of batches, so that one plan can serve them all.
#pragma once

#include <cstdint>
#include <vector>

namespace remate {

// The shape of each tensor of a batch.
using BatchShapes = std::vector<std::vector<std::int64_t>>;

// Whether the ranks agree and no size is over its bound.
bool covers(const BatchShapes& bound, const BatchShapes& shapes);

// The first, smallest and largest sizes of the batches so far.
class ShapeHistory {
 public:
  // A batch of other ranks starts the history again.
  void add(const BatchShapes& shapes);

  // The largest sizes so far, multiplied by `growth` where they have varied. A first dimension that
  // has only shrunk gets no room, since that was a last, partial batch.
  BatchShapes bound(double growth) const;

 private:
  BatchShapes first_;
  BatchShapes smallest_;
  BatchShapes largest_;
};

// The largest im2col buffer of a convolution with up to `positions` outputs an image, each made
// from `patch` inputs, if the kernel takes as many images as fill 30 MiB. TensorFlow's gradients
// do.
std::int64_t largest_unfolding(std::int64_t positions, std::int64_t patch, std::int64_t channels,
                               std::int64_t item_bytes);

}  // namespace remate
