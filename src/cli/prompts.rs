//! The lines of `--prompts`, each read as soon as it is whole.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::{Decoder, UTF_8};

use crate::flags::STANDARD_STREAM;

/// A stream with no line ends must not fill the memory.
const LONGEST_LINE_BYTES: usize = 1 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// A line that is not blank.
pub struct Line {
    /// Counted from 1, with the blank lines, as an editor does.
    pub number: usize,
    text: String,
}

impl Line {
    pub fn prompt(&self) -> Result<&str> {
        // The decoder replaces what is not Unicode, and UTF-16 without a byte-order mark reads as many zeros.
        let is_text = !self.text.contains([char::REPLACEMENT_CHARACTER, '\0']);
        ensure!(is_text, "it is not text in UTF-8; save it as that");
        Ok(&self.text)
    }
}

pub struct Prompts {
    /// What a message calls their source.
    pub name: String,
    pub lines: Box<dyn Iterator<Item = Result<Line>>>,
}

impl Prompts {
    /// A file is read and checked now, before the model is loaded. A pipe is read as its lines are asked for.
    pub fn open(path: &Path) -> Result<Self> {
        if path == STANDARD_STREAM {
            let name = "standard input".to_owned();
            return Ok(Self { lines: Box::new(Lines::new(std::io::stdin().lock(), &name)), name });
        }
        let name = path.display().to_string();
        let file = File::open(path).with_context(|| format!("cannot read --prompts {name}"))?;
        ensure!(!path.is_dir(), "--prompts is {name}, which is a folder; name a text file");
        let lines = Lines::new(BufReader::new(file), &name);
        if !path.is_file() {
            return Ok(Self { lines: Box::new(lines), name });
        }
        let lines: Vec<Line> = lines.collect::<Result<_>>()?;
        ensure!(!lines.is_empty(), "--prompts is {name}, which has no prompt; write one on each line");
        for line in &lines {
            line.prompt().with_context(|| format!("cannot use line {} of {name}", line.number))?;
        }
        Ok(Self { lines: Box::new(lines.into_iter().map(Ok)), name })
    }
}

/// Splits UTF-8, or the Unicode encoding that a byte-order mark names. It never waits for more than one line needs.
struct Lines<Source> {
    source: Source,
    name: String,
    /// `None` once the source has ended.
    decoder: Option<Decoder>,
    /// What is decoded and not yet handed out.
    pending: String,
    count: usize,
}

impl<Source: BufRead> Lines<Source> {
    fn new(source: Source, name: &str) -> Self {
        Self { source, name: name.into(), decoder: Some(UTF_8.new_decoder()), pending: String::new(), count: 0 }
    }

    /// The next line with its end, or `None` after the last.
    fn read_line(&mut self) -> Result<Option<String>> {
        loop {
            if let Some(end) = self.pending.find('\n') {
                return Ok(Some(self.pending.drain(..=end).collect()));
            }
            let Some(decoder) = &mut self.decoder else {
                return Ok(Some(std::mem::take(&mut self.pending)).filter(|last| !last.is_empty()));
            };
            ensure!(self.pending.len() <= LONGEST_LINE_BYTES, "it is longer than a megabyte; give one prompt a line");
            let bytes = self.source.fill_buf()?;
            let has_ended = bytes.is_empty();
            self.pending.reserve(decoder.max_utf8_buffer_length(bytes.len()).context("it is too long")?);
            let (_, read, _) = decoder.decode_to_string(bytes, &mut self.pending, has_ended);
            self.source.consume(read);
            if has_ended {
                self.decoder = None;
            }
        }
    }
}

impl<Source: BufRead> Iterator for Lines<Source> {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            self.count += 1;
            let number = self.count;
            let line = self.read_line().with_context(|| format!("cannot read line {number} of {}", self.name));
            let line = match line.transpose()? {
                Ok(line) => line,
                Err(error) => return Some(Err(error)),
            };
            // Files that are joined together keep each one's byte-order mark.
            let text = line.trim_start_matches(BYTE_ORDER_MARK).trim();
            if !text.is_empty() {
                return Some(Ok(Line { number, text: text.into() }));
            }
        }
    }
}
