//! The names of a split GGUF's files: `STEM-00001-of-00003.gguf`.

/// One file of a split GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GgufPart<'a> {
    /// What all the parts' names start with.
    pub stem: &'a str,
    /// Counted from 1.
    pub number: usize,
    /// How many parts there are.
    pub count: usize,
}

impl<'a> GgufPart<'a> {
    /// None unless the name is a part's.
    pub fn parse(name: &'a str) -> Option<Self> {
        let five_digits = |text: &str| {
            let is_valid = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
            text.parse::<usize>().ok().filter(|_| is_valid)
        };
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let (number, count) = (five_digits(number)?, five_digits(count)?);
        (1..=count).contains(&number).then_some(Self { stem, number, count })
    }

    /// The name of the part with that number.
    pub fn sibling(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)
    }
}
