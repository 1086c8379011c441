//! The gradient of a convolution's input, which is another convolution on the same weights.

use crate::kernels::conv::{Algorithm, Conv, Filters};

impl Conv {
    /// The convolution that takes this one's output gradient, [dilated](dilate) by the stride, to the gradient
    /// of its input of `input_size`. The sources' channels come out with no gaps between them. It does not exist if the
    /// padding is as wide as the kernel.
    pub fn adjoint(&self, input_size: [usize; 2]) -> Option<Self> {
        let Filters { ref inputs, outputs, kernel, transposed, .. } = self.filters;
        let padding = |axis: usize| (kernel[axis] - 1).checked_sub(self.padding[axis]);
        let algorithm = Algorithm::choose(kernel, [1, 1], input_size, self.filters.count());
        Some(Self {
            filters: Filters::new(vec![outputs], inputs.iter().sum(), kernel, !transposed, algorithm),
            stride: [1, 1],
            padding: [padding(0)?, padding(1)?],
            size: input_size,
        })
    }

    /// The height and width of the output with its pixels a stride apart.
    pub fn dilated_size(&self) -> [usize; 2] {
        [0, 1].map(|axis| (self.size[axis] - 1) * self.stride[axis] + 1)
    }
}

/// Copies a map of the convolution's output size to `to`, with zeros between its pixels.
pub fn dilate(conv: &Conv, from: &[f32], to: &mut [f32]) {
    let depth = from.len() / (conv.size[0] * conv.size[1]);
    let [_, width] = conv.dilated_size();
    to.fill(0.0);
    for (pixel, values) in from.chunks_exact(depth).enumerate() {
        let y = pixel / conv.size[1] * conv.stride[0];
        let x = pixel % conv.size[1] * conv.stride[1];
        to[(y * width + x) * depth..][..depth].copy_from_slice(values);
    }
}
