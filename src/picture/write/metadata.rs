//! The two texts that a picture carries, and where each format keeps them.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor};
use std::path::Path;

use anyhow::{Context, Result, bail};
use exif::experimental::Writer;
use exif::{Field, In, Tag, Value};
use image::ImageFormat;

const PARAMETERS_KEYWORD: &str = "parameters";
const COMMAND_KEYWORD: &str = "fewstep";
/// EXIF leaves the maker note to whatever made the picture. By custom it starts with that maker's name.
const MAKER_NOTE_START: &[u8] = b"fewstep\0";
/// The character code of a user comment in UTF-16.
const UNICODE_COMMENT_START: &[u8] = b"UNICODE\0";

/// What a picture says about how it was made.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    /// For other programs, where AUTOMATIC1111's web UI keeps its own: in a PNG's `parameters` text, and otherwise
    /// in the EXIF user comment.
    pub parameters: String,
    /// For the program that made the picture. [`read_command`] gives it back.
    pub command: String,
}

impl Metadata {
    pub(super) fn to_png_texts(&self) -> Vec<(&'static str, String)> {
        vec![(PARAMETERS_KEYWORD, self.parameters.clone()), (COMMAND_KEYWORD, self.command.clone())]
    }

    pub(super) fn to_exif(&self) -> Result<Vec<u8>> {
        let field = |tag, start: &[u8], text: &[u8]| Field {
            tag,
            ifd_num: In::PRIMARY,
            value: Value::Undefined([start, text].concat(), 0),
        };
        // Some readers take the comment as big-endian and others follow the EXIF data's order, so both are big-endian.
        let is_little_endian = false;
        let parameters: Vec<u8> = self.parameters.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let maker_note = field(Tag::MakerNote, MAKER_NOTE_START, self.command.as_bytes());
        let comment = field(Tag::UserComment, UNICODE_COMMENT_START, &parameters);
        let mut writer = Writer::new();
        writer.push_field(&maker_note);
        writer.push_field(&comment);
        let mut bytes = Cursor::new(Vec::new());
        writer.write(&mut bytes, is_little_endian)?;
        Ok(bytes.into_inner())
    }
}

/// The [`Metadata::command`] of a picture. Its format is told by its contents, not its name.
pub fn read_command(picture: impl AsRef<Path>) -> Result<String> {
    let mut file = BufReader::new(File::open(picture)?);
    let command = match image::guess_format(file.fill_buf()?) {
        Ok(ImageFormat::Png) => command_in_png(file)?,
        Ok(ImageFormat::Jpeg | ImageFormat::WebP) => command_in_exif(file)?,
        Ok(ImageFormat::Bmp) => bail!("it is a BMP, which has no place for one"),
        _ => bail!("it is not a PNG, a JPEG or a WebP"),
    };
    command.context("it has none, so another program or an earlier fewstep saved it")
}

fn command_in_png(file: BufReader<File>) -> Result<Option<String>> {
    let reader = png::Decoder::new(file).read_info()?;
    let info = reader.info();
    if let Some(chunk) = info.uncompressed_latin1_text.iter().find(|chunk| chunk.keyword == COMMAND_KEYWORD) {
        return Ok(Some(chunk.text.clone()));
    }
    let chunk = info.utf8_text.iter().find(|chunk| chunk.keyword == COMMAND_KEYWORD);
    Ok(chunk.map(|chunk| chunk.get_text()).transpose()?)
}

fn command_in_exif(mut file: BufReader<File>) -> Result<Option<String>> {
    let exif = match exif::Reader::new().read_from_container(&mut file) {
        Err(exif::Error::NotFound(_)) => return Ok(None),
        result => result?,
    };
    let Some(Field { value: Value::Undefined(note, _), .. }) = exif.get_field(Tag::MakerNote, In::PRIMARY) else {
        return Ok(None);
    };
    Ok(note.strip_prefix(MAKER_NOTE_START).map(|command| String::from_utf8(command.into())).transpose()?)
}
