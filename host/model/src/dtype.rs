//! The ways in which a matrix can be stored.

use std::fmt;
use std::str::FromStr;

use ws_core::Error;

/// How a matrix's rows are encoded. All but [`DType::Fp8`] and [`DType::Mxfp4Hf`] have GGUF's byte
/// layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an F32.
    BF16,
    /// 32 signed bytes and a scale.
    Q8_0,
    /// 32 4-bit codes around 8, and a scale.
    Q4_0,
    /// 32 4-bit codes, a scale and a minimum.
    Q4_1,
    /// 32 5-bit codes around 16, and a scale.
    Q5_0,
    /// 32 5-bit codes, a scale and a minimum.
    Q5_1,
    /// 256 4-bit codes, with a scale and a minimum for each 32.
    Q4K,
    /// 256 5-bit codes, with a scale and a minimum for each 32.
    Q5K,
    /// 256 6-bit codes around 32, with a scale for each 16.
    Q6K,
    /// 256 2-bit codes, with a scale and a minimum for each 16.
    Q2K,
    /// 256 3-bit codes around 4, with a scale for each 16.
    Q3K,
    /// 32 4-bit indices into a table of bytes, and a scale.
    Iq4Nl,
    /// 256 indices into the same table, with a scale for each 32.
    Iq4Xs,
    /// 256 signs, a 9-bit codebook index for each 4, and a scale for each 32.
    Iq3S,
    /// 224 signs for 256 weights, an 8-bit codebook index for each 4, and a scale for each 32.
    Iq3Xxs,
    /// An F32 scale, then 32 E4M3 numbers. It is built at load from safetensors' tiles.
    Fp8,
    /// An E8M0 exponent, then 32 E2M1 codes. Byte `j` holds codes `j` and `j + 16`.
    Mxfp4,
    /// 32 E2M1 codes, whose exponent is stored apart. Byte `j` holds codes `2j` and `2j + 1`.
    Mxfp4Hf,
}

impl DType {
    /// Every type.
    pub const ALL: [Self; 20] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Q2K,
        Self::Q3K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Iq3S,
        Self::Iq3Xxs,
        Self::Fp8,
        Self::Mxfp4,
        Self::Mxfp4Hf,
    ];

    /// Weights in a block. A row is a whole number of blocks.
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 1,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K => 256,
            Self::Iq4Xs | Self::Iq3S | Self::Iq3Xxs => 256,
            _ => 32,
        }
    }

    /// Bytes in a block, without [`DType::Mxfp4Hf`]'s separate exponent.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Q2K => 84,
            Self::Q3K => 110,
            Self::Iq4Nl => 18,
            Self::Iq4Xs => 136,
            Self::Iq3S => 110,
            Self::Iq3Xxs => 98,
            Self::Fp8 => 36,
            Self::Mxfp4 => 17,
            Self::Mxfp4Hf => 16,
        }
    }

    /// The name that GGUF uses. Both layouts of MXFP4 have the same.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::BF16 => "BF16",
            Self::Q8_0 => "Q8_0",
            Self::Q4_0 => "Q4_0",
            Self::Q4_1 => "Q4_1",
            Self::Q5_0 => "Q5_0",
            Self::Q5_1 => "Q5_1",
            Self::Q4K => "Q4_K",
            Self::Q5K => "Q5_K",
            Self::Q6K => "Q6_K",
            Self::Q2K => "Q2_K",
            Self::Q3K => "Q3_K",
            Self::Iq4Nl => "IQ4_NL",
            Self::Iq4Xs => "IQ4_XS",
            Self::Iq3S => "IQ3_S",
            Self::Iq3Xxs => "IQ3_XXS",
            Self::Fp8 => "FP8",
            Self::Mxfp4 | Self::Mxfp4Hf => "MXFP4",
        }
    }

    /// Whether this is F32, F16 or BF16.
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// Whether this is either layout of MXFP4.
    pub const fn is_mxfp4(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::Mxfp4Hf)
    }

    /// Bytes in a row, unless `cols` is not a whole number of blocks or the size overflows.
    pub(crate) fn row_bytes(self, cols: usize) -> Option<usize> {
        if !cols.is_multiple_of(self.block_len()) {
            return None;
        }
        (cols / self.block_len()).checked_mul(self.block_bytes())
    }

    /// `F32, F16, BF16`, for messages.
    pub(crate) fn list(types: impl IntoIterator<Item = Self>) -> String {
        let mut names: Vec<_> = types.into_iter().map(Self::name).collect();
        names.dedup();
        names.join(", ")
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Ignores case. `MXFP4` means GGUF's layout.
    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                let known = Self::list(Self::ALL);
                Error::Argument(format!("unknown weight type `{name}`; expected one of {known}"))
            },
        )
    }
}
