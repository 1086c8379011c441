//! Follows a pickle's instructions, of protocols 2 to 5, and builds records in place of Python's objects.
//!
//! Python's `pickletools` documents the instructions, under the names that they have here.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use super::objects::{Objects, Pickle, Value};
use super::{calls, globals};
use crate::checkpoint::formats::cursor::Cursor;
use crate::checkpoint::formats::header::{LONGEST_KEY, MOST_TENSORS, damaged};

/// A tensor takes about 30, and no instruction adds more than a few values. So this bounds time and memory.
const MOST_INSTRUCTIONS: usize = 1 << 21;
/// A longer string is no key, so it is passed over unread.
const LONGEST_TEXT: usize = 8 * LONGEST_KEY;

pub const PROTO: u8 = 0x80;
const FRAME: u8 = 0x95;
const STOP: u8 = b'.';
const MARK: u8 = b'(';
const POP: u8 = b'0';
const POP_MARK: u8 = b'1';

const NONE: u8 = b'N';
const NEWTRUE: u8 = 0x88;
const NEWFALSE: u8 = 0x89;
const BININT: u8 = b'J';
const BININT1: u8 = b'K';
const BININT2: u8 = b'M';
const LONG1: u8 = 0x8A;
const LONG4: u8 = 0x8B;
const BINFLOAT: u8 = b'G';
const SHORT_BINSTRING: u8 = b'U';
const BINSTRING: u8 = b'T';
const SHORT_BINUNICODE: u8 = 0x8C;
const BINUNICODE: u8 = b'X';
const BINUNICODE8: u8 = 0x8D;
const SHORT_BINBYTES: u8 = b'C';
const BINBYTES: u8 = b'B';
const BINBYTES8: u8 = 0x8E;
const BYTEARRAY8: u8 = 0x96;

const EMPTY_TUPLE: u8 = b')';
const TUPLE1: u8 = 0x85;
const TUPLE3: u8 = 0x87;
const TUPLE: u8 = b't';
const EMPTY_LIST: u8 = b']';
const APPEND: u8 = b'a';
const APPENDS: u8 = b'e';
const EMPTY_DICT: u8 = b'}';
const SETITEM: u8 = b's';
const SETITEMS: u8 = b'u';
const EMPTY_SET: u8 = 0x8F;
const ADDITEMS: u8 = 0x90;
const FROZENSET: u8 = 0x91;

const BINPUT: u8 = b'q';
const LONG_BINPUT: u8 = b'r';
const MEMOIZE: u8 = 0x94;
const BINGET: u8 = b'h';
const LONG_BINGET: u8 = b'j';

const GLOBAL: u8 = b'c';
const INST: u8 = b'i';
const STACK_GLOBAL: u8 = 0x93;
const REDUCE: u8 = b'R';
const NEWOBJ: u8 = 0x81;
const BUILD: u8 = b'b';
const BINPERSID: u8 = b'Q';

/// Reads one pickle, and leaves the cursor at its end.
pub fn unpickle<'a>(cursor: &mut Cursor<'a>) -> Result<Pickle<'a>> {
    let mut machine = Unpickler::default();
    for _ in 0..MOST_INSTRUCTIONS {
        let [opcode] = cursor.array()?;
        if opcode == STOP {
            return Ok(Pickle { root: machine.pop()?, objects: machine.objects });
        }
        if let Some(value) = machine.step(opcode, cursor)? {
            machine.stack.push(value);
        }
        ensure!(
            machine.objects.tensors.len() <= MOST_TENSORS,
            damaged(format_args!("it has more than {MOST_TENSORS} tensors"))
        );
    }
    Err(damaged(format_args!("its pickle has more than {MOST_INSTRUCTIONS} instructions")))
}

#[derive(Default)]
struct Unpickler<'a> {
    stack: Vec<Value<'a>>,
    /// The stack's length at each `MARK` that is still open.
    marks: Vec<usize>,
    /// A map, since the file chooses the indices.
    memo: HashMap<u64, Value<'a>>,
    objects: Objects<'a>,
}

fn malformed() -> anyhow::Error {
    damaged("its pickle is malformed")
}

fn text(bytes: &[u8]) -> Value<'_> {
    if bytes.len() > LONGEST_TEXT { Value::Inert } else { str::from_utf8(bytes).map_or(Value::Inert, Value::Text) }
}

/// From little-endian bytes in two's complement.
fn integer(bytes: &[u8]) -> Value<'_> {
    let is_negative = bytes.last().is_some_and(|byte| byte.cast_signed() < 0);
    let mut extended = if is_negative { [0xFF; 8] } else { [0; 8] };
    let Some(low) = extended.get_mut(..bytes.len()) else { return Value::LongInt(bytes) };
    low.copy_from_slice(bytes);
    Value::Int(i64::from_le_bytes(extended))
}

fn read_global<'a>(cursor: &mut Cursor) -> Result<Value<'a>> {
    let module = String::from_utf8_lossy(cursor.line(LONGEST_KEY)?);
    let name = String::from_utf8_lossy(cursor.line(LONGEST_KEY)?);
    globals::resolve(&module, &name).map(Value::Global)
}

impl<'a> Unpickler<'a> {
    /// Follows one instruction, and returns the value that it pushes, if it has one.
    fn step(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Result<Option<Value<'a>>> {
        match opcode {
            PROTO => cursor.take(1).map(drop)?,
            FRAME => cursor.take(8).map(drop)?,
            MARK => self.marks.push(self.stack.len()),
            POP => self.pop().map(drop)?,
            POP_MARK => self.pop_to_mark().map(drop)?,
            APPEND => self.pop_last(1).and_then(|items| self.append(items))?,
            APPENDS | ADDITEMS => self.pop_to_mark().and_then(|items| self.append(items))?,
            SETITEM => self.pop_last(2).and_then(|items| self.set_items(items))?,
            SETITEMS => self.pop_to_mark().and_then(|items| self.set_items(items))?,
            BINPUT => self.memoise(cursor.unsigned(1)?)?,
            LONG_BINPUT => self.memoise(cursor.unsigned(4)?)?,
            MEMOIZE => self.memoise(self.memo.len() as u64)?,
            BUILD => {
                let attributes = self.pop()?;
                // Only a module keeps tensors in its attributes.
                if let Value::Module(index) = self.top()? {
                    self.objects.containers[index] = vec![attributes];
                }
            }
            _ => return self.make_value(opcode, cursor).map(Some),
        }
        Ok(None)
    }

    fn make_value(&mut self, opcode: u8, cursor: &mut Cursor<'a>) -> Result<Value<'a>> {
        Ok(match opcode {
            NONE | NEWTRUE | NEWFALSE | EMPTY_SET => Value::Inert,
            FROZENSET => self.pop_to_mark().map(|_| Value::Inert)?,
            BINFLOAT => cursor.take(8).map(|_| Value::Inert)?,
            SHORT_BINBYTES => cursor.counted(1).map(|_| Value::Inert)?,
            BINBYTES => cursor.counted(4).map(|_| Value::Inert)?,
            BINBYTES8 | BYTEARRAY8 => cursor.counted(8).map(|_| Value::Inert)?,
            BININT1 => Value::Int(cursor.unsigned(1)?.cast_signed()),
            BININT2 => Value::Int(cursor.unsigned(2)?.cast_signed()),
            BININT => integer(cursor.take(4)?),
            LONG1 => integer(cursor.counted(1)?),
            LONG4 => integer(cursor.counted(4)?),
            SHORT_BINSTRING | SHORT_BINUNICODE => text(cursor.counted(1)?),
            BINSTRING | BINUNICODE => text(cursor.counted(4)?),
            BINUNICODE8 => text(cursor.counted(8)?),
            EMPTY_TUPLE | EMPTY_LIST => self.sequence(Vec::new()),
            TUPLE1..=TUPLE3 => self.pop_last(usize::from(opcode - TUPLE1) + 1).map(|items| self.sequence(items))?,
            TUPLE => self.pop_to_mark().map(|items| self.sequence(items))?,
            EMPTY_DICT => Value::Dict(self.objects.add_container(Vec::new())),
            BINGET => self.recall(cursor.unsigned(1)?)?,
            LONG_BINGET => self.recall(cursor.unsigned(4)?)?,
            GLOBAL => read_global(cursor)?,
            // PyTorch never writes it. Its name is still read, so that the message can quote it.
            INST => read_global(cursor).and(Err(malformed()))?,
            STACK_GLOBAL => {
                let name = self.pop()?.text().ok_or_else(malformed)?;
                let module = self.pop()?.text().ok_or_else(malformed)?;
                Value::Global(globals::resolve(module, name)?)
            }
            REDUCE | NEWOBJ => {
                let arguments = self.pop()?;
                let callable = self.pop()?;
                calls::call(&mut self.objects, callable, arguments).ok_or_else(malformed)?
            }
            BINPERSID => {
                let id = self.pop()?;
                calls::load_persistent(&mut self.objects, id).ok_or_else(malformed)?
            }
            _ => bail!(damaged(format_args!(
                "its pickle has the instruction {opcode:#04x}, which PyTorch does not write"
            ))),
        })
    }

    fn top(&self) -> Result<Value<'a>> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> Result<Value<'a>> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Value<'a>>> {
        let start = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value<'a>>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(malformed)?)
    }

    fn sequence(&mut self, items: Vec<Value<'a>>) -> Value<'a> {
        Value::Sequence(self.objects.add_container(items))
    }

    fn append(&mut self, items: Vec<Value<'a>>) -> Result<()> {
        match self.top()? {
            Value::Sequence(index) => self.objects.containers[index].extend(items),
            Value::Inert => {}
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn set_items(&mut self, items: Vec<Value<'a>>) -> Result<()> {
        match self.top()? {
            Value::Dict(index) if items.len().is_multiple_of(2) => self.objects.containers[index].extend(items),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn memoise(&mut self, index: u64) -> Result<()> {
        self.memo.insert(index, self.top()?);
        Ok(())
    }

    fn recall(&self, index: u64) -> Result<Value<'a>> {
        self.memo.get(&index).copied().ok_or_else(malformed)
    }
}
