// What Python tells a kernel: one struct per operator. stn/backends/_params.py reads this file.
//
// Python has checked every value and launches no kernel whose output is empty. Spatial axes are
// listed innermost first, (x, y, z), and absent ones have size 1. Strides count elements. Every
// field is eight bytes wide, so there is no padding for two compilers to disagree on.
#pragma once

#include "common/portable.h"

namespace stn {

enum DType { kFloat32, kFloat64, kFloat16, kBFloat16, kUInt8, kInt8, kInt16, kInt32, kInt64 };
enum Padding { kConstant, kReplicate, kReflect, kSymmetric, kCircular };
enum SourceKind { kGrid, kOffsets, kAffine, kProjective };

// Where the coordinates of the output's points come from. Also the parameters of affine_grid.
//
//   kGrid        pixel[a] = grid[a] * scale[a] + shift[a]
//   kOffsets     pixel[a] = grid[a] * scale[a] + the point's own index along a
//   kAffine      pixel[a] = row a of M (position, 1) + shift[a]
//   kProjective  the same, with the product divided by the last row's
//
// M is theta times `factor`, element by element, and a position is counted in pixels from the
// output's center. The identity thus maps every pixel onto itself with no rounding.
struct SourceParams {
  i64 ndim;  // 2 or 3
  i64 kind;  // SourceKind
  i64 dtype;
  i64 batch;        // 1 when every image shares one grid or matrix
  i64 stride[3];    // a grid's (batch, point, component), or a matrix's (batch, row, column)
  i64 size[3];      // of the output
  i64 use_double;   // compute in float64 with 64-bit offsets, not in float32 with 32-bit ones
  i64 planar_grad;  // write a grid's gradient as (batch, component, point), not (batch, point,
                    // component)
  double scale[3];
  double shift[3];
  double unit[3];  // output pixels per normalized unit; never 0
  double factor[4][4];
};

// The sampler and its two gradients. Outputs and gradients that a kernel writes are dense.
struct SampleParams {
  SourceParams source;
  i64 dtype;  // of the image, the output and their gradients
  i64 batch;  // of the output
  i64 channels;
  i64 image_batch;  // 1 when every grid reads the same image
  i64 image_size[3];
  i64 image_batch_stride;  // the strides of the image, or of its gradient where that is written
  i64 image_channel_stride;
  i64 image_stride[3];
  i64 out_batch_stride;  // the strides of the output, or of its gradient where that is read
  i64 out_channel_stride;
  i64 out_point_stride;
  i64 taps;        // per axis: 1 nearest, 2 linear, 4 cubic
  i64 padding[3];  // Padding; kReflect mirrors on the outer pixels' centers, kSymmetric on the edge
  double fill;
  double undefined;  // the result at a NaN coordinate: NaN, or the fill if the dtype has none
  i64 integer_fill;  // the fill of kInt16, kInt32 and kInt64 images, which a double can't hold
};

// The pooling windows along one axis.
struct Window {
  i64 in;
  i64 out;
  i64 kernel;  // 0 for adaptive windows
  i64 stride;
  i64 padding;
  i64 dilation;
};

// Every tensor is dense, (planes, z, y, x, channels). A contiguous (N, C, ...) tensor is N * C
// planes of one channel, and a channels_last one is N planes of C.
struct PoolParams {
  i64 dtype;
  i64 planes;
  i64 channels;
  Window axis[3];
  i64 index_bytes;    // max: width of the argmax (2, 4 or 8), or 0 for none; -1 marks no element
  i64 count_padding;  // average: whether padding counts towards the divisor
  i64 divisor;        // average: replaces the window's size unless 0
};

// Along this axis, output o is input (o - before), brought inside by the padding rule.
struct MapAxis {
  i64 in;
  i64 out;
  i64 before;
  i64 stride;  // of the input; negative to flip
};

constexpr int kMaxRank = 32;

// pad and flip, whose output is dense in the order of `axis`, innermost first. In the gradient
// (`fold`) both sides are dense in that order, `stride` says so, and `offset` is 0. Constant
// padding never comes to `fold`, because its gradient is a `remap`.
struct RemapParams {
  i64 dtype;  // fold only
  i64 element_bytes;
  i64 padding;  // Padding
  i64 offset;   // of the input element whose indices are all 0
  i64 rank;     // at least 1
  MapAxis axis[kMaxRank];
  i64 value[2];  // the bytes of the constant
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

// A function of two inputs, a and b, of a few numbers per sample. Each sample's are contiguous.
struct FormulaParams {
  i64 formula;
  i64 ndim;
  i64 dtype;  // float32 or float64
  i64 batch;
  i64 count[2];         // numbers per sample; 0 if b is not used
  i64 batch_stride[2];  // 0 if all samples share them
  i64 outputs;
  double constants[9];
};

// A longer step between neighboring points counts as this, so that its square is finite.
constexpr double kWidestStep = 1e12;
// Below this level, shrinking is just the rounding of a grid that keeps the scale.
constexpr double kLevelNoise = 1e-3;

// Anti-aliased sampling. The fields that the sampler has too mean the same.
struct MipParams {
  i64 ndim;
  i64 dtype;  // of every tensor; float32 or float64
  i64 batch;
  i64 channels;
  i64 image_batch;
  i64 grid_batch;     // also of the footprints
  i64 per_point;      // whether each point has a footprint, and not each grid
  i64 offsets;        // whether the grid is kOffsets
  i64 levels;         // after the image; at least 1
  i64 mipmap_length;  // the pixels of all those
  i64 size[3];
  i64 image_size[3];
  i64 padding[3];
  double scale[3];
  double shift[3];
  double fill;
};

// Along each axis, the tap at distance k <= radius is exp(-k^2 / (2 sigma^2)) over the sum of all.
// Tensors are dense, (planes, z, y, x). Under each of these paddings a blur is its own gradient.
struct BlurParams {
  i64 dtype;  // float32 or float64
  i64 planes;
  i64 size[3];
  i64 padding;    // kConstant (zeros), kSymmetric or kCircular
  i64 radius[3];  // may exceed the size; 0 leaves the axis alone
  double sigma[3];
};

// At each pixel, cov(a, b)^2 / ((var(a) + eps) (var(b) + eps)), over those pixels of its window
// that lie inside the image. Tensors are dense, (planes, z, y, x).
struct LnccParams {
  i64 dtype;  // float32 or float64
  i64 planes;
  i64 size[3];
  i64 radius[3];   // less than the size
  i64 use_double;  // take sums in float64; float32 suits only values near [0, 1]
  double eps;
};

// For each sample, a dense (bins, bins) table, with a's bins as rows. A value is clamped to [0, 1],
// lies at 1 + value * (bins - 3), and is shared between four bins by the cubic B-spline.
struct HistogramParams {
  i64 dtype;  // float32 or float64
  i64 batch;
  i64 points;
  i64 bins;          // at least 4
  i64 stride[3][2];  // (sample, point) of a, b and the weights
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
  i64 image_size[3];  // displace: each is at least 2, and their product is below 2^31
  i64 zeros;          // displace: whether the image is 0 beyond its edge, instead of repeating it
  i64 radius[3];      // force and advect: of the Gaussian blur, which mirrors at the edge
  double sigma[3];
  double gain[3];     // force and advect: the factor for each component
  double difference;  // force: the weight of the squared difference
};

}  // namespace stn
