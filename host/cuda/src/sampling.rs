//! Sends a step's sampling rules to the device while its forward pass runs.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ws_core::{SamplingMetadata, Token};

use crate::driver::{Address, Buffer, Gpu, Result};

/// Mirrors the struct in `sample.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SamplingInfo {
    logit_bias: Address,
    mask: Address,
    seen: Address,
    noise: u64,
    bias_count: u32,
    forced: i32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    top_k: u32,
    repetition_penalty: f32,
    padding: u32,
}

/// The last value sent. Holding the `Arc` keeps its address from being reused for another.
#[derive(Default)]
struct DeviceCopy<T> {
    source: Option<Arc<[T]>>,
    buffer: Option<Buffer>,
}

impl<T> DeviceCopy<T> {
    fn sync<U: Pod>(
        &mut self,
        gpu: &Arc<Gpu>,
        source: Option<&Arc<[T]>>,
        encode: impl Fn(&T) -> U,
    ) -> Result<Address> {
        let Some(source) = source else { return Ok(0) };
        let bytes = source.len() * size_of::<U>();
        let buffer = match self.buffer.take().filter(|buffer| buffer.bytes >= bytes) {
            Some(buffer) => self.buffer.insert(buffer),
            None => {
                self.source = None;
                self.buffer.insert(Buffer::new(gpu, bytes.next_power_of_two().max(4096))?)
            }
        };
        if !self.source.take().is_some_and(|sent| Arc::ptr_eq(&sent, source)) {
            gpu.upload_aside(buffer.address, &source.iter().map(encode).collect::<Vec<_>>())?;
        }
        self.source = Some(source.clone());
        Ok(buffer.address)
    }
}

/// The lists that one of a step's outputs last had. The same sequence is usually there again.
#[derive(Default)]
struct Lists {
    logit_bias: DeviceCopy<(Token, f32)>,
    mask: DeviceCopy<u32>,
    seen: DeviceCopy<u32>,
}

impl Lists {
    fn describe(&mut self, gpu: &Arc<Gpu>, rules: &SamplingMetadata) -> Result<SamplingInfo> {
        let bias = rules.logit_bias.as_ref();
        Ok(SamplingInfo {
            logit_bias: self.logit_bias.sync(gpu, bias, |&(id, bias)| [id, bias.to_bits()])?,
            mask: self.mask.sync(gpu, rules.mask.as_ref(), |&word| word)?,
            seen: self.seen.sync(gpu, rules.seen.as_ref(), |&word| word)?,
            noise: rules.noise,
            bias_count: bias.map_or(0, |bias| bias.len() as u32),
            forced: rules.forced.map_or(-1, |token| token as i32),
            temperature: rules.temperature,
            top_p: rules.top_p,
            min_p: rules.min_p,
            top_k: rules.top_k,
            repetition_penalty: rules.repetition_penalty,
            padding: 0,
        })
    }
}

#[derive(Default)]
pub struct SamplingTable(Vec<Lists>);

impl SamplingTable {
    /// Returns once the rules for each output are at `to`.
    pub fn upload(
        &mut self,
        gpu: &Arc<Gpu>,
        to: Address,
        rules: &[SamplingMetadata],
    ) -> Result<()> {
        self.0.resize_with(self.0.len().max(rules.len()), Lists::default);
        let table = self.0.iter_mut().zip(rules).map(|(lists, rules)| lists.describe(gpu, rules));
        gpu.upload_aside(to, &table.collect::<Result<Vec<_>>>()?)?;
        gpu.synchronize_aside()
    }
}
