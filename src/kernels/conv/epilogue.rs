//! What a convolution does to its result as it writes it: bias, residual, gain, ReLU, statistics.

use crate::kernels::activation::gelu_value;
use crate::kernels::buffer::{CACHE_LINE, map_len, padded};
use crate::kernels::norm::{MOMENT_ROWS, Moments};
use crate::kernels::pointer::SharedMut;
use crate::kernels::simd::{Accuracy, Vector};

/// Where a convolution's result goes: `values = (result + bias + residual) * gain`, perhaps rectified.
pub struct Output<'a> {
    pub values: &'a mut [f32],
    /// Room for the statistics that a later norm needs, or empty.
    pub moments: &'a mut [f32],
    /// One value for each padded channel of the filters.
    pub bias: &'a [f32],
    pub residual: Option<&'a [f32]>,
    pub gain: f32,
    pub relu: bool,
}

impl<'a> Output<'a> {
    /// The result and its bias, with nothing else.
    pub fn plain(values: &'a mut [f32], bias: &'a [f32]) -> Self {
        Self { values, moments: &mut [], bias, residual: None, gain: 1.0, relu: false }
    }
}

/// An [`Output`] whose lengths are checked, and which tasks share.
#[derive(Clone, Copy)]
pub(super) struct Epilogue<'a> {
    values: SharedMut,
    moments: Option<SharedMut>,
    stride: usize,
    bias: &'a [f32],
    residual: Option<&'a [f32]>,
    gain: f32,
    /// The least value that is written.
    floor: f32,
}

impl<'a> Epilogue<'a> {
    pub fn new(output: Output<'a>, size: [usize; 2], channels: usize, blocks: usize) -> Self {
        let Output { values, moments, bias, residual, gain, relu } = output;
        let stride = padded(channels);
        assert_eq!(values.len(), map_len(size, channels));
        assert!(bias.len() >= stride);
        assert!(residual.is_none_or(|residual| residual.len() == values.len()));
        assert!(moments.is_empty() || moments.len() == blocks * MOMENT_ROWS * stride);
        let moments = (!moments.is_empty()).then(|| SharedMut::new(moments));
        let floor = if relu { 0.0 } else { f32::NEG_INFINITY };
        Self { values: SharedMut::new(values), moments, stride, bias, residual, gain, floor }
    }

    /// The padded channel count.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Prefetches the output and the residual of a pixel's `count` channels from `first` on.
    ///
    /// Another core often holds an output line from an earlier layer, and a store would wait for it to give the line
    /// up. A prefetch for writing, issued while the panel's products run, hides that wait.
    ///
    /// # Safety
    /// The CPU supports `V`. The pixel and the channels may be out of range.
    #[inline(always)]
    pub unsafe fn prefetch<V: Vector>(&self, pixel: usize, first: usize, count: usize) {
        for line in 0..count.div_ceil(CACHE_LINE) {
            let at = pixel * self.stride + first + line * CACHE_LINE;
            V::prefetch_for_write(self.values.at(0).wrapping_add(at).cast());
            if let Some(residual) = self.residual {
                V::prefetch(residual.as_ptr().wrapping_add(at).cast());
            }
        }
    }

    /// # Safety
    /// The CPU supports `V`, and `channel` is a multiple of `V::LANES` below the stride.
    #[inline(always)]
    pub unsafe fn writer<V: Vector>(&self, channel: usize) -> Writer<'a, V> {
        let bias = V::load(self.bias.as_ptr().add(channel));
        Writer { epilogue: *self, channel, bias, moments: Moments::new() }
    }
}

/// Writes one vector of channels over one block of pixels.
pub(super) struct Writer<'a, V> {
    epilogue: Epilogue<'a>,
    channel: usize,
    bias: V,
    moments: Moments<V>,
}

impl<V: Vector> Writer<'_, V> {
    /// # Safety
    /// `pixel` is within the output, and no other thread accesses these channels of it.
    #[inline(always)]
    pub unsafe fn write(&mut self, pixel: usize, result: V) {
        self.write_biased(pixel, result + self.bias);
    }

    /// Writes `result` times the GELU of `gate`, each with its own bias.
    ///
    /// # Safety
    /// As for [`Self::write`], and the bias is twice the stride long, with the gates' biases in its second half.
    #[inline(always)]
    pub unsafe fn write_gated(&mut self, pixel: usize, result: V, gate: V, accuracy: Accuracy) {
        let gate = gate + V::load(self.epilogue.bias.as_ptr().add(self.epilogue.stride + self.channel));
        self.write_biased(pixel, (result + self.bias) * gelu_value(gate, accuracy));
    }

    /// # Safety
    /// As for [`Self::write`].
    #[inline(always)]
    unsafe fn write_biased(&mut self, pixel: usize, mut value: V) {
        let at = pixel * self.epilogue.stride() + self.channel;
        if let Some(residual) = self.epilogue.residual {
            value = value + V::load(residual.as_ptr().add(at));
        }
        value = V::splat(self.epilogue.floor).max(value * V::splat(self.epilogue.gain));
        value.store(self.epilogue.values.at(at));
        self.moments.add(value);
    }

    /// Stores the statistics of what was written, if a norm needs them.
    ///
    /// # Safety
    /// `block` is below the epilogue's block count, and no other thread finishes these channels of it.
    #[inline(always)]
    pub unsafe fn finish(self, block: usize) {
        if let Some(moments) = self.epilogue.moments {
            self.moments.store(moments, block, self.epilogue.stride(), self.channel);
        }
    }
}
