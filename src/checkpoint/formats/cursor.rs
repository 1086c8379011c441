//! Reading a binary header in order, with every length checked against what is there.

use anyhow::Result;

use super::header::damaged;

pub struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    /// Passes over bytes without touching them.
    pub fn take(&mut self, len: u64) -> Result<&'a [u8]> {
        let rest = &self.bytes[self.position..];
        let taken = usize::try_from(len).ok().and_then(|len| rest.get(..len));
        let taken =
            taken.ok_or_else(|| damaged(format_args!("it is cut short, or wrongly claims {len} more bytes")))?;
        self.position += taken.len();
        Ok(taken)
    }

    pub fn array<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        Ok(self.take(LEN as u64)?.try_into()?)
    }

    /// A little-endian number of up to 8 bytes.
    pub fn unsigned(&mut self, size: u64) -> Result<u64> {
        Ok(self.take(size)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their length, which takes `size` bytes.
    pub fn counted(&mut self, size: u64) -> Result<&'a [u8]> {
        let len = self.unsigned(size)?;
        self.take(len)
    }

    /// The bytes before the next line feed, which must come within `longest` of them.
    pub fn line(&mut self, longest: usize) -> Result<&'a [u8]> {
        let end = self.bytes[self.position..].iter().take(longest).position(|&byte| byte == b'\n');
        let len = end.ok_or_else(|| damaged("it is cut short, or has a name without an end"))?;
        Ok(&self.take(len as u64 + 1)?[..len])
    }
}
