//! What a convolution does to its result as it writes it: bias, residual, gain, statistics.

use super::buffer::{Disjoint, LINE};
use super::norm::{MOMENT_ROWS, Moments};
use super::pointwise::Activation;
use super::vector::Vector;

/// Where a convolution's result goes: `values = (result + bias + residual) * gain`.
pub struct Output<'a> {
    pub values: &'a mut [f32],
    /// Room for the statistics that a later norm needs, or empty.
    pub moments: &'a mut [f32],
    /// One value for each padded channel of the filters.
    pub bias: &'a [f32],
    pub residual: Option<&'a [f32]>,
    pub gain: f32,
}

/// An [`Output`] that tasks share.
#[derive(Clone, Copy)]
pub(super) struct Epilogue<'a> {
    values: Disjoint,
    moments: Option<Disjoint>,
    stride: usize,
    bias: &'a [f32],
    residual: Option<&'a [f32]>,
    gain: f32,
}

impl<'a> Epilogue<'a> {
    pub fn new(output: Output<'a>, pixels: usize, stride: usize, blocks: usize) -> Self {
        let Output { values, moments, bias, residual, gain } = output;
        assert!(values.len() == pixels * stride && bias.len() >= stride);
        assert!(residual.is_none_or(|residual| residual.len() == values.len()));
        assert!(moments.is_empty() || moments.len() == blocks * MOMENT_ROWS * stride);
        let moments = (!moments.is_empty()).then(|| Disjoint::new(moments));
        Self { values: Disjoint::new(values), moments, stride, bias, residual, gain }
    }

    /// The padded channel count.
    #[inline(always)]
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Fetches the lines that a pixel's `count` channels from `first` on will be written to and added to.
    #[inline(always)]
    pub unsafe fn prefetch<V: Vector>(&self, pixel: usize, first: usize, count: usize) {
        for line in 0..count.div_ceil(LINE) {
            let at = pixel * self.stride + first + line * LINE;
            V::prefetch_to_write(self.values.at(0).wrapping_add(at).cast());
            if let Some(residual) = self.residual {
                V::prefetch(residual.as_ptr().wrapping_add(at).cast());
            }
        }
    }

    /// # Safety
    /// `channel` starts a vector below the stride, and no other task writes it in this block.
    #[inline(always)]
    pub unsafe fn writer<V: Vector>(&self, channel: usize) -> Writer<'a, V> {
        Writer { to: *self, channel, bias: V::load(self.bias.as_ptr().add(channel)), moments: Moments::new() }
    }
}

/// Writes one vector of channels over one block of pixels.
pub(super) struct Writer<'a, V> {
    to: Epilogue<'a>,
    channel: usize,
    bias: V,
    moments: Moments<V>,
}

impl<V: Vector> Writer<'_, V> {
    #[inline(always)]
    pub unsafe fn put(&mut self, pixel: usize, result: V) {
        self.put_biased(pixel, result + self.bias);
    }

    /// The gates' biases follow the values'.
    #[inline(always)]
    pub unsafe fn put_gated(&mut self, pixel: usize, result: V, gate: V) {
        let gate = gate + V::load(self.to.bias.as_ptr().add(self.to.stride + self.channel));
        self.put_biased(pixel, (result + self.bias) * Activation::Gelu.at(gate).0);
    }

    #[inline(always)]
    unsafe fn put_biased(&mut self, pixel: usize, mut value: V) {
        let at = pixel * self.to.stride() + self.channel;
        if let Some(residual) = self.to.residual {
            value = value + V::load(residual.as_ptr().add(at));
        }
        value = value * V::splat(self.to.gain);
        value.store(self.to.values.at(at));
        self.moments.add(value);
    }

    #[inline(always)]
    pub unsafe fn finish(self, block: usize) {
        if let Some(moments) = self.to.moments {
            self.moments.store(moments, block, self.to.stride(), self.channel);
        }
    }
}
