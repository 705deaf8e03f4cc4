//! Structures of a drive's as tables of fields.

use nvm_gpu::internals::spec::{log, text};
use serde_json::{Map, Value, json};

/// A JSON key, an offset and a length in bytes. A field of more than 16 bytes, or called `fr`, is text.
pub type Field = (&'static str, usize, usize);

pub fn decode(page: &[u8], fields: &[Field]) -> Map<String, Value> {
    let value = |&(key, offset, length): &Field| {
        if length > 16 || key == "fr" {
            return (key.into(), json!(text(&page[offset..offset + length])));
        }
        // No real counter is past 64 bits, and JSON has no exact number for one that is.
        let number = log::number(page, offset, length);
        (key.into(), u64::try_from(number).map_or(json!(number as f64), |number| json!(number)))
    };
    fields.iter().map(value).collect()
}

/// Lines of a label and a value, in libnvm's layout.
pub fn table(title: &str, rows: &[(&str, String)]) -> String {
    let rows: String =
        rows.iter().map(|(label, value)| format!("\n{label:<24}: {value}")).collect();
    format!("{:-^60}{rows}", format!(" {title} "))
}
