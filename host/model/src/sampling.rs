//! The sampling parameters that a checkpoint recommends.

use ws_core::files::Fields;

/// The values for a request that gives none. A checkpoint may state any of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingDefaults {
    /// 0 is greedy.
    pub temperature: f64,
    /// 1 keeps every token.
    pub top_p: f64,
    /// 0 keeps every token.
    pub top_k: u32,
    /// 0 keeps every token.
    pub min_p: f64,
    /// OpenAI's.
    pub presence_penalty: f64,
    /// OpenAI's.
    pub frequency_penalty: f64,
    /// transformers'.
    pub repetition_penalty: f64,
}

impl Default for SamplingDefaults {
    /// The model's distribution as it is.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
        }
    }
}

impl SamplingDefaults {
    /// From `generation_config.json`.
    pub(crate) fn from_generation_config(fields: &Fields) -> Self {
        let stated = Self::read(fields, "temperature", "repetition_penalty");
        let is_greedy = fields.value("do_sample").is_some_and(|samples| *samples == false);
        Self { temperature: if is_greedy { 0.0 } else { stated.temperature }, ..stated }
    }

    /// From a GGUF file's metadata.
    pub(crate) fn from_gguf(metadata: &Fields) -> Self {
        Self::read(&metadata.namespace("general.sampling"), "temp", "penalty_repeat")
    }

    /// An unusable value is logged and ignored, because it need not stop the model from loading.
    fn read(fields: &Fields, temperature: &str, repetition_penalty: &str) -> Self {
        let number = |key: &str, least: f64, most: f64| {
            let value = fields.value(key)?;
            let usable = value.as_f64().filter(|number| (least..=most).contains(number));
            if usable.is_none() {
                let file = fields.file();
                tracing::warn!(file, key, %value, "a sampling default of the model is not applied");
            }
            usable
        };
        let plain = Self::default();
        Self {
            temperature: number(temperature, 0.0, 100.0).unwrap_or(plain.temperature),
            top_p: number("top_p", 0.0, 1.0).unwrap_or(plain.top_p),
            // The cast turns -1, which means "no limit", into 0.
            top_k: number("top_k", -1.0, u32::MAX.into()).map_or(plain.top_k, |count| count as u32),
            min_p: number("min_p", 0.0, 1.0).unwrap_or(plain.min_p),
            presence_penalty: number("presence_penalty", -2.0, 2.0)
                .unwrap_or(plain.presence_penalty),
            frequency_penalty: number("frequency_penalty", -2.0, 2.0)
                .unwrap_or(plain.frequency_penalty),
            repetition_penalty: number(repetition_penalty, 0.1, 10.0)
                .unwrap_or(plain.repetition_penalty),
        }
    }
}
