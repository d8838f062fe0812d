//! Token names and ids, each found from the other.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

use super::pieces::Pieces;
use crate::Token;

/// Keeps each name once, and all of them in one buffer.
pub(super) struct Vocabulary {
    names: Pieces,
    /// Hashed by their names.
    tokens: HashTable<Token>,
    hasher: DefaultHashBuilder,
}

impl Vocabulary {
    /// `names` come by ascending id, from 0. An id with no name, or with an earlier id's, stands
    /// for nothing.
    pub(super) fn new(names: &[Option<&str>]) -> Self {
        let mut vocabulary = Self {
            names: Pieces::new(names.iter().map(|name| name.unwrap_or_default())),
            tokens: HashTable::with_capacity(names.len()),
            hasher: DefaultHashBuilder::default(),
        };
        for (name, token) in names.iter().zip(0..) {
            if name.is_some_and(|name| vocabulary.token(name).is_none()) {
                let hash = |&token: &Token| vocabulary.hasher.hash_one(vocabulary.names.get(token));
                vocabulary.tokens.insert_unique(hash(&token), token, hash);
            }
        }
        vocabulary
    }

    pub(super) fn token(&self, name: &str) -> Option<Token> {
        let name = name.as_bytes();
        self.tokens
            .find(self.hasher.hash_one(name), |&token| self.names.get(token) == name)
            .copied()
    }

    pub(super) fn name(&self, token: Token) -> Option<&str> {
        let name = str::from_utf8(self.names.get(token)).ok()?;
        (self.token(name) == Some(token)).then_some(name)
    }

    /// Every name with its token, in no order.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, Token)> {
        self.tokens.iter().filter_map(|&token| Some((self.name(token)?, token)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_belongs_to_its_first_id_and_the_other_ids_have_none() {
        let vocabulary = Vocabulary::new(&[Some("é"), None, Some("ab"), Some("é")]);
        let tokens = ["é", "ab", "a", ""].map(|name| vocabulary.token(name));
        assert_eq!(tokens, [Some(0), Some(2), None, None]);
        let names = [0, 1, 2, 3, 4].map(|token| vocabulary.name(token));
        assert_eq!(names, [Some("é"), None, Some("ab"), None, None]);
    }
}
