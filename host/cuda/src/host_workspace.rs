//! The workspace's slots and projections on the CPU, between steps and off the graph.

use rayon::prelude::*;
use ws_core::{BatchEntry, Workspace, WorkspaceInput, WorkspaceOutput};

use crate::driver::Result;
use crate::shard::Shard;

/// Each batch entry's workspace, with the index of the output that it belongs to.
fn numbered<'a>(batch: &'a [BatchEntry<'a>]) -> Vec<(usize, &'a WorkspaceInput<'a>)> {
    let mut outputs = 0;
    let number = |seq: &'a BatchEntry<'a>| {
        outputs += seq.outputs().count();
        seq.workspace.as_ref().map(|workspace| (outputs - 1, workspace))
    };
    batch.iter().filter_map(number).collect()
}

/// Sends the shards what their `adapter_prepare` and `project` stages would have computed.
pub fn send_projections(
    workspace: &Workspace,
    batch: &[BatchEntry<'_>],
    shards: &[Shard],
) -> Result<()> {
    let Some(adapter) = &workspace.adapter else { return Ok(()) };
    let compute = |(output, input): (usize, &WorkspaceInput<'_>)| {
        let entries = 0..input.entries.map_or(0, |entries| entries.count);
        let projections = entries.flat_map(|entry| {
            (0..adapter.projectors())
                .flat_map(move |projector| adapter.projection(projector, entry, input.slots))
        });
        let gates =
            (0..workspace.layers.len()).flat_map(|hook| adapter.delta_gates(hook, input.slots));
        (output, projections.collect::<Vec<_>>(), gates.collect::<Vec<_>>())
    };
    let computed: Vec<_> = numbered(batch).into_par_iter().map(compute).collect();
    let projection_bytes = adapter.nvirt * adapter.projectors() * adapter.entry_width() * 4;
    for shard in shards {
        let Some(buffers) = shard.planner.workspace.as_ref().and_then(|own| own.adapter.as_ref())
        else {
            continue;
        };
        shard.gpu.bind()?;
        for (output, projections, gates) in &computed {
            shard
                .gpu
                .upload(buffers.projections + (output * projection_bytes) as u64, projections)?;
            shard.gpu.upload(buffers.gates + (output * gates.len() * 4) as u64, gates)?;
        }
    }
    Ok(())
}

/// Probes the step's residuals and updates the slots. The first shard keeps the results.
pub fn read(workspace: &Workspace, batch: &[BatchEntry<'_>], shards: &mut [Shard]) -> Result<()> {
    let (inputs, hooks) = (numbered(batch), workspace.layers.len());
    let mut gathered = vec![(Vec::new(), WorkspaceOutput::default()); inputs.len()];
    let outputs = inputs.last().map_or(0, |last| last.0 + 1);
    for shard in shards.iter_mut().filter(|_| outputs > 0) {
        let Some(buffers) = &shard.planner.workspace else { continue };
        let mut norms = vec![0f32; outputs * 3 * hooks];
        shard.gpu.bind()?;
        shard.gpu.download(buffers.norms, &mut norms)?;
        for hook in
            (0..hooks).filter(|&hook| shard.planner.layers.contains(&workspace.layers[hook]))
        {
            for (&(output, _), (residuals, result)) in inputs.iter().zip(&mut gathered) {
                residuals.push(shard.readback.residual(&shard.planner, output, hook)?);
                let norm = |kind: usize| norms[(output * 3 + kind) * hooks + hook];
                result.write_norms.push(norm(0));
                result.kv_norms.push(norm(1));
                result.write_shares.push(norm(2));
            }
        }
    }
    let results =
        inputs.into_par_iter().zip(gathered).map(|((output, input), (residuals, result))| {
            let probes: Vec<_> = residuals
                .iter()
                .enumerate()
                .flat_map(|(hook, residual)| workspace.probe(hook, residual))
                .collect();
            let slots = workspace.next_slots(input.slots, &[&probes, input.offers].concat());
            (output, WorkspaceOutput { probes, slots: slots.into(), ..result })
        });
    for (index, output) in results.collect::<Vec<_>>() {
        shards[0].workspace_outputs.put(index, output);
    }
    Ok(())
}
