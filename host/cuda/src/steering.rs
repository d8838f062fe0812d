//! The device's copy of a sequence's directions, each sent again only when it changes.

use std::sync::Arc;

use ws_core::Steering;

use crate::driver::{Address, Buffer, Gpu, Result};

#[derive(Default)]
pub struct DeviceSteering {
    steering: Steering,
    directions: Option<Buffer>,
}

impl DeviceSteering {
    /// `[hooks][hidden + 4]`: each direction, then its norm, which is 0 for none.
    pub fn sync(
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
