//! Device copies of what guests set, sent again only when it changes.

use std::sync::Arc;

use bytemuck::Pod;
use ws_core::{Steering, Token};

use crate::driver::{Address, Buffer, Gpu, Result};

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
        source: &Arc<[T]>,
        encode: impl Fn(&T) -> U,
    ) -> Result<Address> {
        let bytes = source.len() * size_of::<U>();
        let buffer = match self.buffer.take().filter(|buffer| buffer.bytes >= bytes) {
            Some(buffer) => self.buffer.insert(buffer),
            None => self.buffer.insert(Buffer::new(gpu, bytes.next_power_of_two().max(4096))?),
        };
        if !self.source.take().is_some_and(|sent| Arc::ptr_eq(&sent, source)) {
            gpu.upload(buffer.address, &source.iter().map(encode).collect::<Vec<_>>())?;
        }
        self.source = Some(source.clone());
        Ok(buffer.address)
    }
}

/// One sequence's settings.
#[derive(Default)]
pub struct SlotSettings {
    logit_bias: DeviceCopy<(Token, f32)>,
    mask: DeviceCopy<u32>,
    steering: Steering,
    directions: Option<Buffer>,
}

impl SlotSettings {
    pub fn logit_bias(&mut self, gpu: &Arc<Gpu>, pairs: &Arc<[(Token, f32)]>) -> Result<Address> {
        self.logit_bias.sync(gpu, pairs, |&(token, bias)| [token, bias.to_bits()])
    }

    pub fn mask(&mut self, gpu: &Arc<Gpu>, mask: &Arc<[u32]>) -> Result<Address> {
        self.mask.sync(gpu, mask, |&word| word)
    }

    /// `[hooks][hidden + 4]`: each direction, then its norm, which is 0 for none.
    pub fn steering(
        &mut self,
        gpu: &Arc<Gpu>,
        steering: &[Option<Arc<[f32]>>],
        hooks: usize,
        hidden: usize,
    ) -> Result<Address> {
        let stride = hidden + 4;
        let address = match &self.directions {
            Some(buffer) => buffer.address,
            None => self.directions.insert(Buffer::new(gpu, hooks * stride * 4)?).address,
        };
        self.steering.resize(hooks, None);
        for (hook, sent) in self.steering.iter_mut().enumerate() {
            let wanted = steering.get(hook).and_then(Option::as_ref);
            if sent.as_ref().map(Arc::as_ptr) != wanted.map(Arc::as_ptr) {
                let mut values = wanted.map_or_else(Vec::new, |direction| direction.to_vec());
                let norm = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
                values.resize(hidden, 0.0);
                values.push(norm as f32);
                gpu.upload(address + (hook * stride * 4) as u64, &values)?;
                *sent = wanted.cloned();
            }
        }
        Ok(address)
    }
}
