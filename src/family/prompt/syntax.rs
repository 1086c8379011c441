//! The brackets and the `BREAK`s of a prompt.

/// What round brackets multiply a weight by, and square ones divide it by.
const EMPHASIS: f64 = 1.1;
const BREAK: &str = "BREAK";

#[derive(Debug, PartialEq)]
pub enum Piece {
    Text {
        text: String,
        weight: f64,
    },
    /// The end of a chunk.
    Break,
}

/// The prompt's text in runs of equal weight. A bracket that is never closed reaches to the end, and one that was
/// never opened is text. Fails with a weight that is no number.
pub fn parse(prompt: &str) -> Result<Vec<Piece>, &str> {
    let mut parser = Parser::default();
    let mut rest = prompt;
    while !rest.is_empty() {
        rest = &rest[parser.take(rest)?..];
    }
    while parser.close(Bracket::Round, EMPHASIS) {}
    while parser.close(Bracket::Square, 1.0 / EMPHASIS) {}
    Ok(merged(parser.pieces))
}

#[derive(Clone, Copy)]
enum Bracket {
    Round,
    Square,
}

#[derive(Default)]
struct Parser {
    pieces: Vec<Piece>,
    /// For each kind of bracket, the first piece within each that is open.
    open: [Vec<usize>; 2],
}

impl Parser {
    /// Reads what `rest` starts with, and returns its length.
    fn take<'a>(&mut self, rest: &'a str) -> Result<usize, &'a str> {
        const SPECIAL: [char; 6] = ['\\', '(', ')', '[', ']', ':'];
        if let Some(escaped) = rest.strip_prefix('\\') {
            // Before any other letter, a backslash is dropped.
            let len = usize::from(escaped.starts_with(['\\', '(', ')', '[', ']']));
            self.add_text(&escaped[..len]);
            return Ok(1 + len);
        }
        if let Some(StatedWeight { number, len }) = StatedWeight::find(rest)
            && !self.open[Bracket::Round as usize].is_empty()
        {
            self.close(Bracket::Round, number.parse().map_err(|_| number)?);
            return Ok(len);
        }
        match rest.as_bytes()[0] {
            b'(' => self.open[Bracket::Round as usize].push(self.pieces.len()),
            b'[' => self.open[Bracket::Square as usize].push(self.pieces.len()),
            b')' if self.close(Bracket::Round, EMPHASIS) => {}
            b']' if self.close(Bracket::Square, 1.0 / EMPHASIS) => {}
            _ => {
                let len = rest.find(SPECIAL).unwrap_or(rest.len()).max(1);
                self.add_text(&rest[..len]);
                return Ok(len);
            }
        }
        Ok(1)
    }

    /// Whether such a bracket was open.
    fn close(&mut self, bracket: Bracket, factor: f64) -> bool {
        let Some(first) = self.open[bracket as usize].pop() else { return false };
        for piece in &mut self.pieces[first..] {
            if let Piece::Text { weight, .. } = piece {
                *weight *= factor;
            }
        }
        true
    }

    fn add_text(&mut self, text: &str) {
        let is_in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        let mut start = 0;
        for (at, _) in text.match_indices(BREAK) {
            let end = at + BREAK.len();
            if !text[..at].ends_with(is_in_word) && !text[end..].starts_with(is_in_word) {
                self.pieces.extend([Piece::Text { text: text[start..at].into(), weight: 1.0 }, Piece::Break]);
                start = end;
            }
        }
        self.pieces.push(Piece::Text { text: text[start..].into(), weight: 1.0 });
    }
}

/// The `:1.2)` that ends a bracket.
struct StatedWeight<'a> {
    number: &'a str,
    len: usize,
}

impl<'a> StatedWeight<'a> {
    fn find(text: &'a str) -> Option<Self> {
        let from_number = text.strip_prefix(':')?.trim_start();
        let digits = from_number.strip_prefix(['+', '-']).unwrap_or(from_number);
        let after = digits.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
        let rest = after.trim_start().strip_prefix(')').filter(|_| after.len() < digits.len())?;
        Some(Self { number: &from_number[..from_number.len() - after.len()], len: text.len() - rest.len() })
    }
}

/// Joins neighbours of one weight, which are then tokenised as one text.
fn merged(pieces: Vec<Piece>) -> Vec<Piece> {
    let mut merged = Vec::new();
    for piece in pieces {
        match (merged.last_mut(), piece) {
            (Some(Piece::Text { text, weight }), Piece::Text { text: next, weight: same }) if *weight == same => {
                *text += &next
            }
            (_, piece) => merged.push(piece),
        }
    }
    merged
}

/// The first `[from:to:step]`, `[to:step]` or `[one|other]`, with which the web UI changes a prompt between steps.
pub fn schedule_in(prompt: &str) -> Option<&str> {
    let is_schedule = |inside: &str| {
        inside.contains('|') || inside.rsplit_once(':').is_some_and(|(_, step)| step.trim().parse::<f64>().is_ok())
    };
    prompt.split_inclusive(']').find_map(|before| {
        let start = before.rfind('[').filter(|&start| !before[..start].ends_with('\\'))?;
        is_schedule(before[start + 1..].strip_suffix(']')?).then_some(&before[start..])
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn shown(prompt: &str) -> String {
        let show = |piece: Piece| match piece {
            Piece::Text { text, weight } => format!("<{text}|{weight:.3}>"),
            Piece::Break => "/".into(),
        };
        parse(prompt).unwrap().into_iter().map(show).collect()
    }

    #[test]
    fn weights_multiply_and_stray_brackets_are_kept() {
        assert_eq!(shown("a ((red) [fox]:2 ) den"), "<a |1.000><red|2.200>< |2.000><fox|1.818>< den|1.000>");
        assert_eq!(shown("(open [end"), "<open |1.100><end|1.000>");
        assert_eq!(shown(r"a) b] 4:3) \(c\) \d"), "<a) b] 4:3) (c) d|1.000>");
        assert_eq!(shown("(a)(b)(c: -.5)(d:e)"), "<ab|1.100><c|-0.500><d:e|1.100>");
        assert_eq!(shown("a BREAK BREAKS é_BREAK,BREAK"), "<a |1.000>/< BREAKS é_BREAK,|1.000>/<|1.000>");
        assert_eq!(parse("(a:1.2.3)"), Err("1.2.3"));
    }

    #[test]
    fn schedules_are_told_from_plain_brackets() {
        assert_eq!(schedule_in("[dim] a [cat:dog:0.4] b"), Some("[cat:dog:0.4]"));
        assert_eq!(schedule_in("[cow|horse]"), Some("[cow|horse]"));
        assert_eq!(schedule_in(r"[(a:1.2)] [b: c] \[d:1]"), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 256, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn escaped_text_comes_back_whole(text in r"[a-cé🐈 ()\[\]\\:.1]{1,24}") {
            let _ = (parse(&text), schedule_in(&text));
            let escape = |letter: char| if r"()[]\".contains(letter) { format!(r"\{letter}") } else { letter.into() };
            let escaped: String = text.chars().map(escape).collect();
            prop_assert_eq!(parse(&escaped), Ok(vec![Piece::Text { text, weight: 1.0 }]));
        }
    }
}
