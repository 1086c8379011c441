//! The checks that keep safe callers from reaching memory that is not theirs.

use crate::kernels::buffer::AlignedBuffer;
use crate::kernels::engine::{Engine, InstructionSet};
use crate::kernels::pool::Pool;
use crate::kernels::prologue::{Input, InputMap};
use crate::kernels::resample::resample;

#[test]
fn one_file_cannot_back_two_buffers() {
    let file = tempfile::tempfile().unwrap();
    let _first = AlignedBuffer::in_file(file.try_clone().unwrap(), 100).unwrap();
    assert!(AlignedBuffer::in_file(file, 100).is_err());
}

#[test]
#[should_panic(expected = "length overflows")]
fn a_size_whose_length_wraps_around_is_refused() {
    let engine = Engine::new(InstructionSet::Portable, false, 0).unwrap();
    // Multiplied by 16 channels, this width wraps around to the length of one pixel.
    let width = usize::MAX / 16 + 2;
    let sources = [InputMap { values: &[0.0; 16], channels: 16, moments: &[] }];
    let input = Input {
        sources: &sources,
        size: [1, width],
        upsample: false,
        scale: &[1.0; 16],
        shift: &[0.0; 16],
        silu: false,
    };
    resample(engine, &mut Pool::new(1).unwrap(), &input, false, &mut [0.0; 16]);
}
