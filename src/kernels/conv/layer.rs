//! The shape of a convolution.

use serde::{Deserialize, Serialize};

use super::algorithm::{Algorithm, tile_count};
use super::filters::Filters;

/// One convolution layer. A linear layer is a 1x1 convolution with a pixel for each token.
///
/// Every pair is the vertical value and then the horizontal one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conv {
    pub filters: Filters,
    pub stride: [usize; 2],
    /// Zeros above and to the left; those below and to the right follow from `size`.
    pub padding: [usize; 2],
    /// The output's height and width.
    pub size: [usize; 2],
}

impl Conv {
    /// The number of rows that each packed weight is multiplied with, which are tiles or pixels.
    pub fn gemm_rows(&self) -> usize {
        let side = match self.filters.algorithm {
            Algorithm::Direct => 1,
            Algorithm::UpsampleConv | Algorithm::Winograd2 => 2,
            Algorithm::Winograd4 => 4,
        };
        tile_count(self.size, side)
    }

    /// Whether it has the shape that Winograd's algorithm needs.
    pub fn is_3x3_stride_1(&self) -> bool {
        self.filters.kernel == [3, 3] && self.stride == [1, 1]
    }

    /// Whether it is a 3x3 convolution that is centred on each pixel of an input of this size.
    pub fn keeps_size(&self, input_size: [usize; 2]) -> bool {
        self.is_3x3_stride_1() && self.padding == [1, 1] && self.size == input_size
    }

    /// The multiplies and adds of the direct algorithm, which is what other runtimes count.
    pub fn operations(&self) -> usize {
        2 * self.filters.count() * self.size[0] * self.size[1]
    }
}
