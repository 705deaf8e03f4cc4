//! What the tools say on stderr: lines, and a progress bar in the place of the last one.

use std::{
    fmt::Display,
    io::{self, Write},
};

use indicatif::ProgressBar;
use parking_lot::Mutex;

struct Screen {
    is_quiet: bool,
    /// What has been said of a line that has not ended.
    open_line: String,
    bar: Option<ProgressBar>,
}

static SCREEN: Mutex<Screen> =
    Mutex::new(Screen { is_quiet: false, open_line: String::new(), bar: None });

/// Escapes the characters that a terminal would obey, in a way that JSON also reads.
pub fn printable(text: impl Display) -> String {
    let mut shown = String::new();
    for character in text.to_string().chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown += &format!("\\u{:04x}", character as u32);
        } else {
            shown.push(character);
        }
    }
    shown
}

/// If stderr is closed there is nobody to tell, and no reason to stop.
fn write(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

impl Screen {
    fn clear_bar(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
            write(&format!("\r{}", self.open_line));
        }
    }
}

/// Prints a line.
pub fn say(line: impl Display) {
    begin_line(format_args!("{line}\n"));
}

/// The same, without ending the line.
pub fn begin_line(text: impl Display) {
    let (text, mut screen) = (printable(text), SCREEN.lock());
    if !screen.is_quiet {
        screen.clear_bar();
        write(&text);
        match text.rsplit_once('\n') {
            Some((_, rest)) => screen.open_line = rest.into(),
            None => screen.open_line += &text,
        }
    }
}

/// Prints a warning that cannot wait, on a line of its own, and even within `quietly`.
pub fn warn(text: impl Display) {
    let (text, mut screen) = (printable(text), SCREEN.lock());
    screen.clear_bar();
    let line_break = if screen.open_line.is_empty() { "" } else { "\n" };
    write(&format!("{line_break}warning: {text}\n{}", screen.open_line));
}

/// Runs `work` with nothing said.
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    SCREEN.lock().is_quiet = true;
    let result = work();
    SCREEN.lock().is_quiet = false;
    result
}

/// Has `draw` update the bar. It is made anew if something has been said since the last call.
pub fn draw_bar(make: impl FnOnce() -> ProgressBar, draw: impl FnOnce(&ProgressBar)) {
    draw(SCREEN.lock().bar.get_or_insert_with(|| {
        write("\r");
        make()
    }));
}

/// Takes the bar off the screen while `work` runs, which must say nothing on stderr.
pub fn without_bar<T>(work: impl FnOnce() -> T) -> T {
    let mut screen = SCREEN.lock();
    screen.clear_bar();
    work()
}
