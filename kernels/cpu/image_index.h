// Maps each batch item of the sampler's output to the input image that it reads, and each image to
// the batch items that read it.
#pragma once

#include <numeric>
#include <vector>

#include "common/params.h"

namespace stn {

// Returns the batch index of the input image that item n of the output batch reads.
inline i64 image_of(const SampleParams& p, i64 n) {
  if (p.index) return clamped_image(p, reinterpret_cast<const i64*>(p.index)[n]);
  return p.image_batch == 1 ? 0 : n;
}

// Returns a copy of `p` with `index` set. Batch item n of the output then reads the input image
// whose batch index is index[n].
inline SampleParams with_index(SampleParams p, const void* index) {
  p.index = reinterpret_cast<i64>(index);
  return p;
}

// A list of the output's batch items, sorted by the input image that they read. The items that read
// image i are at positions [start(i), start(i + 1)) of the list.
class ItemsByImage {
 public:
  explicit ItemsByImage(const SampleParams& p) : per_image_(p.batch / p.image_batch) {
    if (!p.index) return;
    // Copy `p.index` into `image`, so that the counts in `starts_` stay valid even if another
    // thread changes the index tensor.
    std::vector<i64> image(p.batch);
    starts_.resize(p.image_batch + 1);
    for (i64 n = 0; n < p.batch; ++n) ++starts_[(image[n] = image_of(p, n)) + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::vector<i64> next = starts_;
    items_.resize(p.batch);
    images_.resize(p.batch);
    for (i64 n = 0; n < p.batch; ++n) {
      const i64 position = next[image[n]]++;
      items_[position] = n;
      images_[position] = image[n];
    }
  }

  i64 start(i64 image) const { return items_.empty() ? image * per_image_ : starts_[image]; }
  i64 count(i64 image) const { return start(image + 1) - start(image); }
  i64 item_at(i64 position) const { return items_.empty() ? position : items_[position]; }
  i64 image_at(i64 position) const {
    return items_.empty() ? position / per_image_ : images_[position];
  }

 private:
  i64 per_image_;  // the number of batch items that read each image, if `p.index` is null
  std::vector<i64> starts_, items_, images_;
};

}  // namespace stn
