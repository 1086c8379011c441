//! An ONNX value seen as a feature map.
//!
//! Exporters reshape and transpose freely around norms and attention. Following which factors of a
//! value's index count channels and which count pixels makes all of those free, whoever wrote them.

use serde::{Deserialize, Serialize};

use crate::kernels::padded;

/// The index of a feature map in a program.
pub type MapId = usize;

/// One factor of a value's row-major index: `size` steps of `stride` channels, or pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Factor {
    pub is_channel: bool,
    pub size: usize,
    pub stride: usize,
}

impl Factor {
    pub fn channels(size: usize, stride: usize) -> Self {
        Self { is_channel: true, size, stride }
    }

    pub fn pixels(size: usize) -> Self {
        Self { is_channel: false, size, stride: 1 }
    }
}

/// A value's factors, outermost first, in their one shortest form.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Order(Vec<Factor>);

impl Order {
    pub fn new(factors: impl IntoIterator<Item = Factor>) -> Self {
        let mut merged: Vec<Factor> = Vec::new();
        for factor in factors.into_iter().filter(|factor| factor.size != 1) {
            match merged.last_mut() {
                Some(outer) if outer.is_channel == factor.is_channel && outer.stride == factor.size * factor.stride => {
                    *outer = Factor { size: outer.size * factor.size, ..factor };
                }
                _ => merged.push(factor),
            }
        }
        Self(merged)
    }

    /// `[channel][pixel]`, as ONNX holds images.
    pub fn planar(channels: usize, pixels: usize) -> Self {
        Self::new([Factor::channels(channels, 1), Factor::pixels(pixels)])
    }

    /// `[pixel][channel]`, as ONNX holds tokens.
    pub fn tokens(channels: usize, pixels: usize) -> Self {
        Self::new([Factor::pixels(pixels), Factor::channels(channels, 1)])
    }

    fn count(&self, is_channel: bool) -> usize {
        self.0.iter().filter(|factor| factor.is_channel == is_channel).map(|factor| factor.size).product()
    }

    pub fn channels(&self) -> usize {
        self.count(true)
    }

    pub fn pixels(&self) -> usize {
        self.count(false)
    }

    pub fn is_planar(&self) -> bool {
        *self == Self::planar(self.channels(), self.pixels())
    }

    /// The factors of each axis of `shape`, unless an axis cuts a factor unevenly.
    fn by_axis(&self, shape: &[usize]) -> Option<Vec<Vec<Factor>>> {
        let mut rest: Vec<Factor> = self.0.iter().rev().copied().collect();
        let mut axes = Vec::new();
        for mut wanted in shape.iter().copied() {
            let mut axis = Vec::new();
            while wanted > 1 {
                let factor = rest.pop()?;
                let size = factor.size.min(wanted);
                if factor.size % size != 0 || wanted % size != 0 {
                    return None;
                }
                axis.push(Factor { size, stride: factor.stride * factor.size / size, ..factor });
                rest.extend((factor.size > size).then_some(Factor { size: factor.size / size, ..factor }));
                wanted /= size;
            }
            axes.push(axis);
        }
        rest.is_empty().then_some(axes)
    }

    /// The order once the axes of `shape` are rearranged, so that `sources[i]` comes at `i`.
    pub fn transposed(&self, shape: &[usize], sources: &[usize]) -> Option<Self> {
        let axes = self.by_axis(shape)?;
        let moved: Option<Vec<_>> = sources.iter().map(|&source| axes.get(source)).collect();
        Some(Self::new(moved?.into_iter().flatten().copied()))
    }

    /// Whether broadcasting a tensor of shape `other` over `shape` gives each channel one of its values.
    pub fn broadcasts_by_channel(&self, shape: &[usize], other: &[usize]) -> bool {
        let Some(axes) = self.by_axis(shape).filter(|_| other.len() <= shape.len()) else { return false };
        let varying = axes[shape.len() - other.len()..].iter().zip(other).filter(|(_, size)| **size != 1);
        other.iter().product::<usize>() == self.channels()
            && Self::new(varying.flat_map(|(axis, _)| axis).copied()) == Self::planar(self.channels(), 1)
    }

    /// Writes row-major values as a stored feature map.
    pub fn store(&self, values: &[f32], map: &mut [f32]) {
        map.fill(0.0);
        self.for_each(|index, place| map[place] = values[index]);
    }

    /// Reads a stored feature map as row-major values.
    pub fn load(&self, map: &[f32], values: &mut [f32]) {
        self.for_each(|index, place| values[index] = map[place]);
    }

    /// Calls `visit` with each element's row-major index and its place in a stored feature map.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        fn walk(factors: &[Factor], row: usize, place: usize, index: &mut usize, visit: &mut impl FnMut(usize, usize)) {
            // A value of one element has no factors.
            let factor = factors.first().copied().unwrap_or(Factor::pixels(1));
            let inner = factors.get(1..).unwrap_or_default();
            let stride = if factor.is_channel { factor.stride } else { factor.stride * row };
            for place in (0..factor.size).map(|step| place + step * stride) {
                if inner.is_empty() {
                    visit(*index, place);
                    *index += 1;
                } else {
                    walk(inner, row, place, index, visit);
                }
            }
        }
        walk(&self.0, padded(self.channels()), 0, &mut 0, &mut visit);
    }
}

/// A named value of the graph, and how to read it as a feature map.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Operand {
    pub name: String,
    pub order: Order,
}

impl Operand {
    pub fn new(name: &str, order: Order) -> Self {
        Self { name: name.into(), order }
    }

    /// Another value whose elements are in the same order.
    pub fn renamed(&self, name: &str) -> Self {
        Self::new(name, self.order.clone())
    }

    pub fn padded_channels(&self) -> usize {
        padded(self.order.channels())
    }

    /// Floats in the stored feature map.
    pub fn stored_len(&self) -> usize {
        self.order.pixels() * self.padded_channels()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splitting_heads_and_joining_them_again_changes_nothing() {
        let tokens = Order::tokens(24, 10);
        let heads = tokens.transposed(&[1, 10, 3, 8], &[0, 2, 1, 3]).unwrap();
        assert_eq!(heads, Order::new([Factor::channels(3, 8), Factor::pixels(10), Factor::channels(8, 1)]));
        assert_eq!(heads.transposed(&[1, 3, 10, 8], &[0, 2, 1, 3]), Some(tokens.clone()));
        assert_eq!(tokens.transposed(&[10, 24], &[1, 0]), Some(Order::planar(24, 10)));
        assert_eq!(tokens.transposed(&[16, 15], &[1, 0]), None);
    }

    #[test]
    fn a_vector_along_the_width_is_not_taken_for_one_along_the_channels() {
        let order = Order::planar(8, 64);
        assert!(order.broadcasts_by_channel(&[1, 8, 8, 8], &[8, 1, 1]));
        assert!(!order.broadcasts_by_channel(&[1, 8, 8, 8], &[8]));
        assert!(!order.broadcasts_by_channel(&[1, 8, 8, 8], &[8, 1]));
    }
}
