//! A load's arrays in the drive's order, cut into steps of one size.

use std::ops::Range;

use super::arrays::Array;
use crate::file::Run;

/// The bytes of one array that are in one step.
pub struct Piece {
    array: usize,
    bytes: Range<u64>,
}

impl Piece {
    pub fn length(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

pub struct Steps {
    arrays: Vec<Array>,
    pub steps: Vec<Vec<Piece>>,
}

pub fn bytes_of(pieces: &[Piece]) -> u64 {
    pieces.iter().map(Piece::length).sum()
}

impl Steps {
    pub fn new(mut arrays: Vec<Array>, step_bytes: u64) -> Self {
        arrays.retain(|array| array.bytes > 0);
        arrays.sort_by_key(|array| array.start_of(0));
        let (mut steps, mut room) = (Vec::<Vec<Piece>>::new(), 0);
        for (number, array) in arrays.iter().enumerate() {
            let mut start = 0;
            while start < array.bytes {
                if room == 0 {
                    steps.push(Vec::new());
                    room = step_bytes;
                }
                let length = (array.bytes - start).min(room);
                let piece = Piece { array: number, bytes: start..start + length };
                steps.last_mut().expect("one has begun").push(piece);
                start += length;
                room -= length;
            }
        }
        Self { arrays, steps }
    }

    /// Where `piece` goes, from the output's address.
    pub fn place_of(&self, piece: &Piece) -> u64 {
        self.arrays[piece.array].place.wrapping_add(piece.bytes.start)
    }

    /// The length of the runs of the array that has `piece`.
    pub fn run_bytes(&self, piece: &Piece) -> u64 {
        self.arrays[piece.array].run_bytes
    }

    /// The runs of `piece`, of which the first goes to `address`.
    pub fn runs(&self, piece: &Piece, address: u64) -> impl Iterator<Item = Run> {
        self.arrays[piece.array].runs(piece.bytes.clone(), address)
    }
}
