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
//   kAffine      pixel[a] = q[a] + shift[a]
//   kProjective  pixel[a] = q[a] / q[ndim] + shift[a]
//
// Here q is the matrix-vector product M * (position, 1), and M is the elementwise product of theta
// and `factor`. `position` is the output point, measured in pixels from the center of the output.
// In these units, the identity matrix maps every pixel onto itself without rounding errors.
struct SourceParams {
  i64 ndim;  // 2 or 3
  i64 kind;  // a value of the enum SourceKind
  i64 dtype;
  i64 batch;        // 1 when every image shares one grid or matrix
  i64 stride[3];    // grid strides (batch, point, component) or matrix strides (batch, row, col)
  i64 size[3];      // the size of the output
  i64 use_double;   // 1: use float64 and 64-bit offsets; 0: use float32 and 32-bit offsets
  i64 planar_grad;  // whether a grid's gradient has the component axis before the point axis
  double scale[3];
  double shift[3];
  double unit[3];  // output pixels per normalized unit; never 0
  double factor[4][4];
};

// The parameters of the sampling kernel, and of the kernels for its gradients with respect to the
// image and to the grid or matrix. Every tensor that these kernels write is dense.
struct SampleParams {
  SourceParams source;
  i64 dtype;  // the dtype of the image, the output and their gradients
  i64 batch;  // the batch size of the output
  i64 channels;
  // The number of input images. If `index` is used, it can be any number. Otherwise it is either
  // `batch` (one image per output item) or 1 (all output items read the same image).
  i64 image_batch;
  // The address of an optional array that says which input image each output item reads. It is 0 if
  // there is no such array. Python always passes 0 here, and passes the array as a separate tensor.
  // The CPU kernels then fill in this field. The CUDA kernels use the separate tensor directly.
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
  // Replaces `fill` for kInt16, kInt32 and kInt64 images, because a double can't hold every int64.
  i64 integer_fill;
};

// Clamps `entry`, an image number from the array at `p.index`, to the valid range. Python has
// already checked that array, but its contents could have changed since. The clamp ensures that a
// kernel never reads outside the images.
STN_INLINE i64 clamped_image(const SampleParams& p, i64 entry) {
  return smaller(larger<i64>(entry, 0), p.image_batch - 1);
}

// The pooling windows along one axis.
struct Window {
  i64 in;
  i64 out;
  i64 kernel;  // the window's size, or 0 for adaptive pooling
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

// One axis of a `pad` or `flip` operation. Output index o reads input index (o - before). If that
// index lies outside the input, the padding mode determines the value.
struct MapAxis {
  i64 in;
  i64 out;
  i64 before;
  i64 stride;  // the input's stride, which is negative to flip the axis
};

constexpr int kMaxRank = 32;

// The parameters of two kernels: `remap` pads or flips a tensor, and `fold` computes the gradient
// of padding. `axis` lists the axes innermost first, and the output is dense in that order.
//
// For `fold`, the input is dense in that order too, so each `stride` is the dense stride and
// `offset` is 0. `fold` is never used for constant padding, because `remap` computes that gradient.
struct RemapParams {
  i64 dtype;  // used only by `fold`
  i64 element_bytes;
  i64 padding;  // a value of the enum Padding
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

// The parameters for evaluating one of the small functions in formulas.h, which take two inputs, a
// and b. Each input has a few values per sample, and the values of one sample are contiguous.
struct FormulaParams {
  i64 formula;
  i64 ndim;
  i64 dtype;  // float32 or float64
  i64 batch;
  i64 count[2];         // how many values a and b have per sample; count[1] is 0 if b is not used
  i64 batch_stride[2];  // 0 for an input that all samples share
  i64 outputs;
  double constants[9];
};

// Anti-aliasing measures the distance between neighboring sampling points. That distance is clamped
// to this value, so that its square is finite.
constexpr double kWidestStep = 1e12;
// A computed mipmap level below this value is treated as 0. Rounding errors can give such a level
// even if the grid doesn't scale the image.
constexpr double kLevelNoise = 1e-3;

// The parameters of anti-aliased sampling. If SampleParams or SourceParams has a field of the same
// name, the meaning is the same. A footprint measures how far apart neighboring output points lie
// in the input image.
struct MipParams {
  i64 ndim;
  i64 dtype;  // the dtype of every tensor: float32 or float64
  i64 batch;
  i64 channels;
  i64 image_batch;
  i64 grid_batch;     // the batch size of the grid and of the footprints
  i64 per_point;      // whether there is one footprint per point, instead of one per grid
  i64 offsets;        // whether the grid holds offsets instead of positions (see kOffsets)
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
// shape (planes, z, y, x). For all supported padding modes, the backward pass applies this same
// blur to the gradient.
struct BlurParams {
  i64 dtype;  // float32 or float64
  i64 planes;
  i64 size[3];
  i64 padding;    // kConstant (zeros), kSymmetric or kCircular
  i64 radius[3];  // may exceed `size`; an axis with radius 0 is not blurred
  double sigma[3];
};

// The parameters of local normalized cross-correlation (LNCC). The result at each pixel is
// cov(a, b)^2 / ((var(a) + eps) (var(b) + eps)), computed over the part of the pixel's window that
// lies inside the image. Tensors are dense, with the shape (planes, z, y, x).
struct LnccParams {
  i64 dtype;  // float32 or float64
  i64 planes;
  i64 size[3];
  i64 radius[3];   // the window's radius along each axis; less than `size`
  i64 use_double;  // whether to sum in float64; float32 is accurate only for pixels near [0, 1]
  double eps;
};

// The parameters of the joint histogram of two inputs, a and b. Each sample gives a dense table of
// shape (bins, bins), with one row per bin of a. Each input value is clamped to [0, 1] and placed
// at bin position 1 + value * (bins - 3). A cubic B-spline then spreads the point's weight over
// four bins along each axis.
struct HistogramParams {
  i64 dtype;  // float32 or float64
  i64 batch;
  i64 points;
  i64 bins;          // at least 4
  i64 stride[3][2];  // the (sample, point) strides of a, b and the weights
};

// The operators of deformable registration. Every tensor is float32, dense, and holds one sample.
// A displacement field has the shape (ndim, z, y, x), is measured in voxels, and lists the x
// component first.
//
//   displace         Samples an image at matrix * (x + field(x), 1) with linear interpolation. The
//                    matrix has the shape (ndim, ndim + 1).
//   force            Multiplies the central differences of the warped image by
//                    (score_grad + difference * (target - warped)) * weights, and blurs the result.
//                    score_grad is the similarity's gradient with respect to the warped image.
//   advect           Composes a field with the step v = gain * force / sqrt(|force|^2 + softness),
//                    which gives v(x) + field(x + v(x)), and blurs the result. `softness` is a
//                    scalar. Because v is shorter than a voxel, field(x + v) is not interpolated.
//                    It is estimated from one-sided differences, taken in the direction of v.
//   least_jacobian   Gives, at each voxel, the smallest Jacobian determinant of x + field(x) over
//                    all combinations of forward and backward differences along the axes.
//   edge_directions  Encodes the direction of an image's gradient at each voxel, ignoring its sign,
//                    in 2 channels for 2D and 5 for 3D. reference/fields.py has the formula.
struct FieldParams {
  i64 ndim;
  i64 size[3];
  i64 image_size[3];  // displace: each side is at least 2, and their product is below 2^31
  i64 zeros;          // displace: whether to pad the image with zeros instead of its edge values
  i64 radius[3];  // force and advect: the radius of the Gaussian blur, which uses mirror padding
  double sigma[3];
  double gain[3];     // scales each component of the force, the step v or the image's gradient
  double difference;  // force: the weight of (target - warped) in the formula above
};

}  // namespace stn
