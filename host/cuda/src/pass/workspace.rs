//! The workspace's launches: the adapter's before the layers, probes and slots after them.

use super::matmul::{Product, Role};
use super::{Pass, Planner};
use crate::pack::CHUNK;
use crate::source::{File, Kernel, output_stride};

impl Pass<'_> {
    /// Makes this step's entries and gates. A workspace on the host has already sent the
    /// projections and the gates.
    pub(super) fn synthesise(&mut self) {
        let Planner { buffers, workspace: Some(workspace), on_host, .. } = self.planner else {
            return;
        };
        let Some(adapter) = workspace.adapter.as_ref().filter(|_| self.shape.workspace) else {
            return;
        };
        let (outputs, work) = (self.shape.outputs, self.layout.work);
        if !on_host {
            let args = [&[work], &adapter.preparing[..], &[adapter.blends, adapter.gates]].concat();
            let kernel = Kernel::new(File::AdapterPrepare, 1024, &[]);
            self.push("adapter_prepare", kernel, [outputs, 1, 1], args);
            let product = Product {
                stage: "project",
                input: adapter.blends,
                output: adapter.projections,
                stride: adapter.projector.rows,
                per_output: adapter.nvirt,
                groups: 1,
            };
            self.matmul(Role::Workspace(product), &adapter.projector);
        }
        let inputs = [work, self.layout.output_tokens, buffers.rotations[0], adapter.projections];
        let grid = [self.planner.info.options.hooked_layers.len(), outputs, 1];
        let args = [&inputs[..], &adapter.writing, &[workspace.norms, self.planner.clamps]];
        self.push("adapter_write", Kernel::new(File::AdapterWrite, 1024, &[]), grid, args.concat());
    }

    /// The hook's mode in `norm.cu`, and the workspace's part of that kernel's arguments.
    pub(super) fn hook_arguments(&self, hook: Option<usize>) -> (usize, [u64; 7]) {
        let Planner { info, workspace, .. } = self.planner;
        let (Some(hook), Some(workspace), true) = (hook, workspace, self.shape.workspace) else {
            return (hook.is_some().into(), [0; 7]);
        };
        let hidden = info.spec.hidden_size;
        let probe_inputs = workspace.probe_inputs
            + (hook * self.shape.outputs * hidden.next_multiple_of(CHUNK) * 2) as u64;
        let mut args = [self.layout.work, probe_inputs, workspace.norms, 0, 0, 0, 0];
        let Some(adapter) = &workspace.adapter else { return (2, args) };
        let rank = adapter.rank;
        let (rows, scales) = ((hook * rank * hidden * 2) as u64, (hook * rank * 4) as u64);
        args[3..].copy_from_slice(&[
            adapter.gates,
            adapter.delta_in + rows,
            adapter.delta_out + rows,
            adapter.delta_scales + scales,
        ]);
        (3, args)
    }

    pub(super) fn update_slots(&mut self) {
        let Planner { info, workspace: Some(workspace), on_host: false, workspace_out, .. } =
            self.planner
        else {
            return;
        };
        if !self.shape.workspace {
            return;
        }
        let shape = workspace.shape;
        let (grid, work) = ([self.shape.outputs, 1, 1], self.layout.work);
        let (groups, stride) = (info.options.hooked_layers.len(), output_stride(shape.probe_dim));
        let probe = Product {
            stage: "probe",
            input: workspace.probe_inputs,
            output: workspace.features,
            stride,
            per_output: 1,
            groups,
        };
        self.matmul(Role::Workspace(probe), &workspace.probes);

        for round in 0..shape.iterations {
            let previous = if round > 0 { workspace.slots } else { 0 };
            let mut attend = Kernel::new(File::SlotsAttend, 1024, &[]);
            attend.shared_bytes = shape.slots * (shape.slot_dim + shape.probe_dim) * 4;
            let args = vec![
                work,
                self.layout.lists,
                workspace.initial,
                workspace.query,
                workspace.features,
                previous,
                workspace.update_inputs,
            ];
            self.push("slots_attend", attend, grid, args);
            let update = Product {
                stage: "slots_product",
                input: workspace.update_inputs,
                output: workspace.updates,
                stride: 2 * shape.slot_dim,
                per_output: shape.slots,
                groups: 1,
            };
            self.matmul(Role::Workspace(update), &workspace.update);
            let workspace_out = if round + 1 == shape.iterations { *workspace_out } else { 0 };
            let args = vec![
                work,
                workspace.updates,
                previous,
                workspace.slots,
                workspace.features,
                workspace.norms,
                workspace_out,
            ];
            self.push("slots_update", Kernel::new(File::SlotsUpdate, 1024, &[]), grid, args);
        }
        self.plan.workspace_end = (self.shape.outputs >= 16).then_some(self.plan.launches.len());
    }
}
