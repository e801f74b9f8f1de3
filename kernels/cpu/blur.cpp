#include "cpu/kernels.h"
#include "cpu/separable.h"

namespace stn {
namespace {

template <class R>
void blur_as(const BlurParams& p, In input, Out output) {
  const i64 width = p.size[0], pixels = width * p.size[1] * p.size[2];
  Separable<R>::gaussian(p.size, p.radius, p.sigma, p.padding)
      .run(
          p.planes, 1,
          [&](const Rows<R>& rows) {
            const R* from = static_cast<const R*>(input) + rows.plane * pixels + rows.start;
            convert_all<R>(rows.data, from, width);
          },
          [&](const Rows<R>& rows) {
            R* to = static_cast<R*>(output) + rows.plane * pixels + rows.start;
            convert_all<R>(to, rows.data, width);
          });
}

}  // namespace

void blur(const BlurParams& p, In input, Out output) {
  p.dtype == kFloat64 ? blur_as<double>(p, input, output) : blur_as<float>(p, input, output);
}

}  // namespace stn
