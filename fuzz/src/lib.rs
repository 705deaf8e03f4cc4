//! What each fuzz target does with an input, and what must then hold.

pub mod controller;
pub mod headers;
mod machine;
pub mod namespace;
pub mod pages;
pub mod server;
pub mod specifications;
pub mod transfers;

#[cfg(test)]
mod tests {
    use arbitrary::{Arbitrary, Unstructured};

    /// Blind inputs, mostly of small bytes. They keep the checks themselves true between fuzzer runs.
    fn sample<T: for<'a> Arbitrary<'a>>(check: fn(T)) {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let bytes: Vec<_> = (0..2000).map(|_| random.u8(..) >> random.u8(..8) | 1).collect();
            check(T::arbitrary_take_rest(Unstructured::new(&bytes)).unwrap());
        }
    }

    #[test]
    fn the_checks_hold_for_seeded_inputs() {
        sample(super::controller::check);
        sample(super::namespace::check);
        sample(super::server::check);
        sample(super::transfers::check);
        sample(|bytes: Vec<u8>| super::pages::check(&bytes));
        sample(|bytes: Vec<u8>| super::headers::check(&bytes));
        include_str!("../specifications.dict").split('"').for_each(super::specifications::check);
    }
}
