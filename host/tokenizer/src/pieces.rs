//! The bytes of every token, in one buffer.

use ws_core::Token;

/// One buffer for all tokens. Most are a few bytes long, so an allocation for each would take four
/// times the memory.
pub(super) struct Pieces {
    bytes: Vec<u8>,
    /// Where each token starts in `bytes`, and then where the last one ends.
    bounds: Vec<usize>,
}

impl Pieces {
    /// `pieces` come by ascending id, from 0.
    pub(super) fn new(pieces: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        for piece in pieces {
            bytes.extend_from_slice(piece.as_ref());
            bounds.push(bytes.len());
        }
        Self { bytes, bounds }
    }

    pub(super) fn count(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Empty for an id past the last.
    pub(super) fn get(&self, token: Token) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_id_gets_its_own_bytes_and_an_unknown_one_none() {
        let pieces = Pieces::new([b"ab".to_vec(), Vec::new(), b"c".to_vec()]);
        let found = [0, 1, 2, 3, 4, Token::MAX].map(|token| pieces.get(token));
        assert_eq!(found, [&b"ab"[..], b"", b"c", b"", b"", b""]);
        assert_eq!(pieces.count(), 3);
    }
}
