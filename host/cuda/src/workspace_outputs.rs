//! What the workspace's kernels leave in a step, for the host and for the next step.
//!
//! Copying a large batch's slots would keep the GPU waiting between steps. So in a decode step
//! the host reads them while the head is at work, and those that come back unchanged are not sent again.

use std::collections::HashMap;
use std::sync::Arc;

use ws_core::{BackendInfo, Workspace, WorkspaceOutput};

use crate::driver::{Address, Event, Gpu, Pinned, Result};
use crate::workspace::DeviceWorkspace;

/// Words in the kernels' `WorkspaceOutput`.
fn output_words(workspace: &Workspace) -> usize {
    workspace.layers.len() * (3 + workspace.shape.probe_dim) + workspace.initial.len()
}

fn parse(workspace: &Workspace, mut words: &[f32]) -> WorkspaceOutput {
    let hooks = workspace.layers.len();
    let mut take = |count: usize| words.split_off(..count).unwrap_or_default();
    WorkspaceOutput {
        write_norms: take(hooks).into(),
        kv_norms: take(hooks).into(),
        write_shares: take(hooks).into(),
        probes: take(hooks * workspace.shape.probe_dim).into(),
        slots: take(workspace.initial.len()).into(),
    }
}

pub struct WorkspaceOutputs {
    written: Pinned<f32>,
    /// Follows the kernel that writes them.
    pub ready: Event,
    /// By output, until they are taken.
    outputs: Vec<Option<WorkspaceOutput>>,
    /// The last slots that were read, by their address on the host, with their address on the
    /// device. Holding the `Arc` keeps the first from being reused.
    kept: HashMap<usize, (Arc<[f32]>, Address)>,
    /// The device's buffer that holds those, and the one that the next step writes.
    buffers: [Address; 2],
    slot_bytes: usize,
}

impl WorkspaceOutputs {
    pub fn new(
        gpu: &Arc<Gpu>,
        info: &BackendInfo,
        device: Option<&DeviceWorkspace>,
    ) -> Result<Self> {
        let workspace = info.options.workspace.as_deref();
        let words = info.options.max_outputs() * workspace.map_or(0, output_words);
        Ok(Self {
            written: Pinned::new(gpu, words)?,
            ready: Event::new(gpu)?,
            outputs: Vec::new(),
            kept: HashMap::new(),
            buffers: device.map_or([0; 2], |device| device.kept),
            slot_bytes: workspace.map_or(0, |workspace| size_of_val(&workspace.initial[..])),
        })
    }

    pub fn address(&self) -> Address {
        self.written.address()
    }

    /// The device's copy of these slots, if it has one.
    pub fn kept(&self, slots: &[f32]) -> Option<Address> {
        self.kept.get(&slots.as_ptr().addr()).map(|kept| kept.1)
    }

    /// Where the coming step keeps an output's slots.
    pub fn destination(&self, output: usize) -> Address {
        self.buffers[1] + (output * self.slot_bytes) as u64
    }

    /// Drops the outputs that nothing took in the last step.
    pub fn begin(&mut self) {
        self.outputs.clear();
    }

    /// Waits for the step's workspace, and reads these outputs of it.
    pub fn read(&mut self, workspace: &Workspace, outputs: &[usize]) -> Result<()> {
        self.kept.clear();
        self.ready.synchronize()?;
        let words = output_words(workspace);
        for &index in outputs {
            let output = parse(workspace, &self.written.values()[index * words..][..words]);
            let kept = (output.slots.clone(), self.destination(index));
            self.kept.insert(output.slots.as_ptr().addr(), kept);
            self.put(index, output);
        }
        self.buffers.reverse();
        Ok(())
    }

    pub fn put(&mut self, index: usize, output: WorkspaceOutput) {
        self.outputs.resize(self.outputs.len().max(index + 1), None);
        self.outputs[index] = Some(output);
    }

    pub fn take(&mut self, index: usize) -> Option<WorkspaceOutput> {
        self.outputs.get_mut(index)?.take()
    }
}
