//! Launches of the products that LoRAs can update.

use super::matmul::Role;
use super::{Pass, pair};
use crate::loras::{MAX_STACKED, Site};
use crate::model::DeviceMatrix;
use crate::pack::CHUNK;
use crate::source::{File, Kernel};

impl Pass<'_> {
    /// Plans the products of stacked matrices, whose `role` depends on their first row. Returns how
    /// many partial outputs they leave for each token.
    pub(super) fn adapted(
        &mut self,
        site: Option<Site>,
        matrices: &[DeviceMatrix],
        role: impl Fn(usize) -> Role,
    ) -> usize {
        let rows: usize = matrices.iter().map(|matrix| matrix.rows).sum();
        let ([ranks, addend], tokens) = (self.planner.lora_scratch, self.shape.tokens);
        let site = site.filter(|_| self.shape.loras);
        if let Some(site) = site {
            let update = pair(site.index(self.layer), matrices[0].chunks * CHUNK);
            let input = self.operands(role(0), &matrices[0]).input;
            let args = vec![self.layout.loras, input, ranks, addend, update, pair(rows, tokens)];
            let each = if tokens > 128 { 8 } else { 1 };
            let defines = [("MAX_STACKED", MAX_STACKED), ("TOKENS", each)];
            let (kernel, groups) = (|file| Kernel::new(file, 256, &defines), tokens.div_ceil(each));
            let blocks = (2048 / groups).clamp(1, 96);
            self.push("lora_in", kernel(File::LoraIn), [groups, blocks, 1], args.clone());
            self.push("lora_out", kernel(File::LoraOut), [groups, rows.div_ceil(256), 1], args);
        }
        let (mut first_row, mut parts) = (0, 0);
        for matrix in matrices {
            let own = site.map(|_| [addend + 4 * first_row as u64, rows as u64 / 2]);
            parts = self.matmul_adding(role(first_row), matrix, own);
            first_row += matrix.rows;
        }
        parts
    }
}
