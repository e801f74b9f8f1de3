// The parameters that Python passes to the kernels, with one struct per operator.
// stn/backends/_params.py parses this file.
//
// Python has checked every value, and never launches a kernel whose output is empty. Spatial axes
// are listed innermost first, as (x, y, z), and an absent axis has size 1. Strides count elements.
// Every field is eight bytes wide, so that the structs have the same layout under every compiler.
#pragma once

#include "common/portable.h"

namespace stn {

enum DType { kFloat32, kFloat64, kFloat16, kBFloat16, kUInt8, kInt8, kInt16, kInt32, kInt64 };
enum Padding { kConstant, kReplicate, kReflect, kSymmetric, kCircular };
enum SourceKind { kGrid, kOffsets, kAffine, kProjective };

// Describes the source, which is the grid or matrix that gives each output point its coordinates in
// the input image. This struct also holds the parameters of affine_grid.
//
//   kGrid        pixel[a] = grid[a] * scale[a] + shift[a]
//   kOffsets     pixel[a] = grid[a] * scale[a] + the point's own index along a
//   kAffine      pixel[a] = row a of M (position, 1) + shift[a]
//   kProjective  like kAffine, but the product is first divided by the product of M's last row
//
// M is the elementwise product of theta and `factor`. A position is measured in pixels from the
// center of the output. The identity therefore maps every pixel onto itself without rounding.
struct SourceParams {
  i64 ndim;  // 2 or 3
  i64 kind;  // SourceKind
  i64 dtype;
  i64 batch;        // 1 when every image shares one grid or matrix
  i64 stride[3];    // a grid's (batch, point, component), or a matrix's (batch, row, column)
  i64 size[3];      // the size of the output
  i64 use_double;   // compute in float64 with 64-bit offsets, not in float32 with 32-bit ones
  i64 planar_grad;  // lay out a grid's gradient as (batch, component, point), not components last
  double scale[3];
  double shift[3];
  double unit[3];  // output pixels per normalized unit; never 0
  double factor[4][4];
};

// The parameters of the sampler and of its two gradients. Outputs and gradients that a kernel
// writes are dense.
struct SampleParams {
  SourceParams source;
  i64 dtype;  // the dtype of the image, the output and their gradients
  i64 batch;  // the batch size of the output
  i64 channels;
  // The number of images. Without an index, it is `batch`, or 1 if every item reads the same image.
  i64 image_batch;
  // The address of the index, which gives the image that each output item reads, or 0 if there is
  // none. Python leaves it at 0: the CPU's kernels set it, and CUDA's take the index separately.
  i64 index;
  i64 image_size[3];
  // The image_* strides describe the image, or its gradient in a kernel that writes that gradient.
  i64 image_batch_stride;
  i64 image_channel_stride;
  i64 image_stride[3];
  // The out_* strides describe the output, or its gradient in a kernel that reads that gradient.
  i64 out_batch_stride;
  i64 out_channel_stride;
  i64 out_point_stride;
  i64 taps;  // input pixels read per axis: 1 for nearest, 2 for linear, 4 for cubic
  // One Padding per axis. kReflect mirrors about the centers of the outer pixels, and kSymmetric
  // mirrors about the edge of the image.
  i64 padding[3];
  double fill;
  double undefined;  // the result at a NaN coordinate: NaN, or `fill` if the dtype has no NaN
  i64 integer_fill;  // the fill of kInt16, kInt32 and kInt64 images, which a double can't hold
};

// Returns a valid image number for any entry of an index. Python has refused invalid entries, but
// the index could change afterward, and must never cause a read outside the images.
STN_INLINE i64 clamped_image(const SampleParams& p, i64 entry) {
  return smaller(larger<i64>(entry, 0), p.image_batch - 1);
}

// The pooling windows along one axis.
struct Window {
  i64 in;
  i64 out;
  i64 kernel;  // 0 for adaptive windows
  i64 stride;
  i64 padding;
  i64 dilation;
};

// The parameters of pooling. Every tensor is dense, with the shape (planes, z, y, x, channels). A
// contiguous (N, C, ...) tensor has N * C planes of one channel, and a channels_last tensor has N
// planes of C channels.
struct PoolParams {
  i64 dtype;
  i64 planes;
  i64 channels;
  Window axis[3];
  // Max pooling: the size of an argmax index in bytes (2, 4 or 8), or 0 if no indices are stored.
  // The index -1 marks a window that has no element.
  i64 index_bytes;
  i64 count_padding;  // average pooling: whether padding counts toward the divisor
  i64 divisor;        // average pooling: if not 0, the divisor to use instead of the window's size
};

// One axis of pad or flip. Output index o reads input index (o - before). The padding rule handles
// an index that lies outside the input.
struct MapAxis {
  i64 in;
  i64 out;
  i64 before;
  i64 stride;  // the input's stride, which is negative to flip the axis
};

constexpr int kMaxRank = 32;

// The parameters of pad and flip. The output is dense in the order of `axis`, innermost first. In
// the gradient kernel (`fold`), both tensors are dense in that order, `stride` holds the dense
// strides, and `offset` is 0. `fold` never handles constant padding, whose gradient is a `remap`.
struct RemapParams {
  i64 dtype;  // used only by `fold`
  i64 element_bytes;
  i64 padding;  // Padding
  i64 offset;   // the offset of the input element whose indices are all 0
  i64 rank;     // at least 1
  MapAxis axis[kMaxRank];
  i64 value[2];  // the bytes of the fill value for constant padding
};

enum Formula {
  kAttention,
  kRigid,
  kSimilarity,
  kPlacement,
  kCompose,
  kPenalty,
  kDrift,
  kFootprint
};

// The parameters of a formula, which is a function of two inputs, a and b. Each input has a few
// numbers per sample, and the numbers of one sample are contiguous.
struct FormulaParams {
  i64 formula;
  i64 ndim;
  i64 dtype;  // float32 or float64
  i64 batch;
  i64 count[2];         // the numbers per sample in a and in b; count[1] is 0 if b is not used
  i64 batch_stride[2];  // 0 for an input that all samples share
  i64 outputs;
  double constants[9];
};

// The distance between neighboring points is clamped to this value, so that its square is finite.
constexpr double kWidestStep = 1e12;
// A mipmap level below this value is only the rounding error of a grid that doesn't change the
// scale.
constexpr double kLevelNoise = 1e-3;

// The parameters of anti-aliased sampling. Fields that the sampler's structs also have mean the
// same here. A footprint measures how far apart neighboring output points lie in the input image.
struct MipParams {
  i64 ndim;
  i64 dtype;  // the dtype of every tensor: float32 or float64
  i64 batch;
  i64 channels;
  i64 image_batch;
  i64 grid_batch;     // the batch size of the grid and of the footprints
  i64 per_point;      // whether there is one footprint per point, instead of one per grid
  i64 offsets;        // whether the grid is kOffsets
  i64 levels;         // the number of mipmap levels, not counting the image; at least 1
  i64 mipmap_length;  // the total number of pixels in those levels
  i64 size[3];
  i64 image_size[3];
  i64 padding[3];
  double scale[3];
  double shift[3];
  double fill;
};

// The parameters of a Gaussian blur. Along each axis, the weight at distance k <= radius is
// exp(-k^2 / (2 sigma^2)), normalized so that the weights sum to 1. Tensors are dense, with the
// shape (planes, z, y, x). With each supported padding, the backward pass is the same blur.
struct BlurParams {
  i64 dtype;  // float32 or float64
  i64 planes;
  i64 size[3];
  i64 padding;    // kConstant (zeros), kSymmetric or kCircular
  i64 radius[3];  // may exceed the size; 0 leaves the axis alone
  double sigma[3];
};

// The parameters of local normalized cross-correlation (LNCC). The result at each pixel is
// cov(a, b)^2 / ((var(a) + eps) (var(b) + eps)), computed over the part of the pixel's window that
// lies inside the image. Tensors are dense, with the shape (planes, z, y, x).
struct LnccParams {
  i64 dtype;  // float32 or float64
  i64 planes;
  i64 size[3];
  i64 radius[3];   // less than the size
  i64 use_double;  // take sums in float64; float32 suits only values near [0, 1]
  double eps;
};

// The parameters of the joint histogram of a and b. Each sample gives a dense (bins, bins) table
// whose rows are the bins of a. A value is clamped to [0, 1] and placed at 1 + value * (bins - 3).
// A cubic B-spline then spreads its weight over four bins.
struct HistogramParams {
  i64 dtype;  // float32 or float64
  i64 batch;
  i64 points;
  i64 bins;          // at least 4
  i64 stride[3][2];  // the (sample, point) strides of a, b and the weights
};

// The four operators of deformable registration. Every tensor is float32, dense, and holds one
// sample. A displacement field has the shape (ndim, z, y, x), is measured in voxels, and lists the
// x component first.
//
//   displace        Samples an image at matrix * (x + field(x), 1) with linear interpolation. The
//                   matrix has the shape (ndim, ndim + 1).
//   force           Multiplies the central differences of the warped image by
//                   (score_grad + difference * (target - warped)) * weights, and blurs the result.
//                   score_grad is the similarity score's gradient with respect to the warped image.
//   advect          Composes a field with the step v = gain * force / sqrt(|force|^2 + softness),
//                   which gives v(x) + field(x + v(x)), and blurs the result. Softness is one
//                   number. A step is shorter than a voxel, so the difference toward the neighbor
//                   that it points at replaces interpolation.
//   least_jacobian  Gives, at each voxel, the smallest Jacobian determinant of x + field(x) among
//                   the cells that meet there.
struct FieldParams {
  i64 ndim;
  i64 size[3];
  i64 image_size[3];  // displace: each side is at least 2, and their product is below 2^31
  i64 zeros;          // displace: whether the image is 0 beyond its edge, instead of repeating it
  i64 radius[3];  // force and advect: the radius of the Gaussian blur, which mirrors at the edge
  double sigma[3];
  double gain[3];     // force and advect: the factor for each component
  double difference;  // force: the weight of the squared difference
};

}  // namespace stn
