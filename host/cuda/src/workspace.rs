//! The workspace's parameters and working memory on a device.

use half::f16;
use ws_core::{Adapter, BackendInfo, Workspace, WorkspaceShape};
use ws_model::{Linear, Matrix};

use crate::arena::Arena;
use crate::driver::{Address, Result};
use crate::model::{DeviceMatrix, upload_groups};
use crate::pack::{CHUNK, float_row_scale};
use crate::pages::LayerCache;
use crate::source::output_stride;

/// Words in the kernels' `WorkInfo`.
pub fn work_words(workspace: &Workspace) -> usize {
    (8 + 2 * workspace.layers.len()).next_multiple_of(4)
}

/// The kernels' files give each buffer's shape.
pub struct DeviceWorkspace {
    pub shape: WorkspaceShape,
    pub probes: DeviceMatrix,
    pub update: DeviceMatrix,
    pub initial: Address,
    pub query: Address,
    pub probe_inputs: Address,
    pub features: Address,
    pub update_inputs: Address,
    pub updates: Address,
    pub slots: Address,
    /// The slots that steps leave, in turn here and there.
    pub kept: [Address; 2],
    pub norms: Address,
    pub adapter: Option<DeviceAdapter>,
}

pub struct DeviceAdapter {
    pub nvirt: usize,
    pub rank: usize,
    pub projector: DeviceMatrix,
    /// `mix`, `delta_gate`, `delta_gate_bias`, `layer_gate`.
    pub preparing: [Address; 4],
    /// `head_scale`, `entry_bias`, `logit_bias`, and each hook's cache.
    pub writing: [Address; 4],
    pub delta_in: Address,
    pub delta_out: Address,
    pub delta_scales: Address,
    pub blends: Address,
    pub gates: Address,
    pub projections: Address,
}

/// `groups` matrices of `cols` columns, one after another.
fn upload(
    arena: &mut Arena,
    groups: usize,
    values: &[f32],
    cols: usize,
    bias: Option<&[f32]>,
) -> Result<DeviceMatrix> {
    let weight = Matrix::from_f32(values.len() / cols, cols, values);
    upload_groups(arena, groups, &Linear { weight, bias: bias.map(<[f32]>::to_vec) })
}

impl DeviceWorkspace {
    /// `caches` has each hook's cache, if it is on this device and can take entries.
    pub fn upload(
        arena: &mut Arena,
        info: &BackendInfo,
        workspace: &Workspace,
        caches: &[Option<LayerCache>],
    ) -> Result<Self> {
        let (shape, hooks) = (workspace.shape, workspace.layers.len());
        let (hidden, outputs) = (info.spec.hidden_size, info.options.max_outputs());
        let joined = shape.probe_dim + shape.slot_dim;
        let slot_bytes = outputs * workspace.initial.len() * 4;
        Ok(Self {
            shape,
            probes: upload(arena, hooks, &workspace.probes, hidden, None)?,
            update: upload(arena, 1, &workspace.update, joined, Some(&workspace.update_bias))?,
            initial: arena.copy_of(&workspace.initial)?,
            query: arena.copy_of(&workspace.query)?,
            probe_inputs: arena.zeroed(hooks * outputs * hidden.next_multiple_of(CHUNK) * 2)?,
            features: arena.zeroed(hooks * outputs * output_stride(shape.probe_dim) * 4)?,
            update_inputs: arena
                .zeroed(outputs * shape.slots * joined.next_multiple_of(CHUNK) * 2)?,
            updates: arena.zeroed(2 * slot_bytes)?,
            slots: arena.zeroed(slot_bytes)?,
            kept: [arena.zeroed(slot_bytes)?, arena.zeroed(slot_bytes)?],
            norms: arena.zeroed(outputs * hooks * 12)?,
            adapter: workspace
                .adapter
                .as_ref()
                .map(|adapter| DeviceAdapter::upload(arena, info, adapter, shape.slot_dim, caches))
                .transpose()?,
        })
    }
}

/// Rows in F16, each divided by a power of two that brings it into range, and those divisors.
fn to_scaled_f16(values: &[f32], width: usize) -> (Vec<f16>, Vec<f32>) {
    let scales: Vec<_> = values.chunks(width).map(float_row_scale).collect();
    let scaled = values.iter().enumerate().map(|(at, value)| value / scales[at / width]);
    (scaled.map(f16::from_f32).collect(), scales)
}

impl DeviceAdapter {
    fn upload(
        arena: &mut Arena,
        info: &BackendInfo,
        adapter: &Adapter,
        slot_dim: usize,
        caches: &[Option<LayerCache>],
    ) -> Result<Self> {
        let (hidden, outputs) = (info.spec.hidden_size, info.options.max_outputs());
        let ((reads, read_scales), (writes, write_scales)) =
            (to_scaled_f16(&adapter.delta_in, hidden), to_scaled_f16(&adapter.delta_out, hidden));
        let scales: Vec<_> =
            read_scales.iter().zip(write_scales).map(|(read, write)| read * write).collect();
        let caches: Vec<_> = caches
            .iter()
            .map(|cache| cache.map_or([0; 2], |cache| [cache.pages, cache.biases]))
            .collect();
        Ok(Self {
            nvirt: adapter.nvirt,
            rank: adapter.rank,
            projector: upload(arena, 1, &adapter.projector, slot_dim, None)?,
            preparing: [
                arena.copy_of(&adapter.mix)?,
                arena.copy_of(&adapter.delta_gate)?,
                arena.copy_of(&adapter.delta_gate_bias)?,
                arena.copy_of(&adapter.layer_gate)?,
            ],
            writing: [
                arena.copy_of(&adapter.head_scale)?,
                arena.copy_of(&adapter.entry_bias)?,
                arena.copy_of(&adapter.logit_bias)?,
                arena.copy_of(&caches)?,
            ],
            delta_in: arena.copy_of(&reads)?,
            delta_out: arena.copy_of(&writes)?,
            delta_scales: arena.copy_of(&scales)?,
            blends: arena.zeroed(outputs * adapter.nvirt * slot_dim.next_multiple_of(CHUNK) * 2)?,
            gates: arena.zeroed(outputs * adapter.delta_gate_bias.len() * 4)?,
            projections: arena.zeroed(
                outputs * adapter.nvirt * adapter.projectors() * adapter.entry_width() * 4,
            )?,
        })
    }
}
