//! The trainable parameters, their initial values and their scales.
//!
//! Adam moves every number at about the same speed, while a real model's residuals have a few
//! dimensions that dwarf the rest, and its keys and values differ in size from head to head. So
//! each tensor is a variable of about unit size, times a fixed scale measured on the unhooked pass.

use candle_core::{Result, Tensor, Var};
use rand::Rng;
use rand::rngs::SmallRng;
use ws_core::{Adapter, ModelSpec, Workspace, WorkspaceShape};

use crate::corpus::Corpus;
use crate::latent::WorkspaceTensors;
use crate::ops::{tensor, to_floats};
use crate::{HookSettings, Settings};

/// Keys learn more slowly in the rotary pairs that turn by over a radian in this many steps. An
/// entry then scores about the same when it is old as when it was trained.
const HORIZON: f32 = 256.0;
/// A key's change is amplified by the softmax, and a value's is diluted by it.
const KEY_SPEED: f32 = 0.5;
const VALUE_SPEED: f32 = 1.5;
/// The smallest scale, which prevents division by zero.
const MIN_SCALE: f32 = 1e-6;

/// Tensors that share a learning rate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    Slots,
    Entries,
    Delta,
}

pub struct Parameter {
    pub group: Group,
    pub variable: Var,
    /// Broadcasts to the variable's shape.
    scale: Tensor,
    /// Whether the L2 penalty counts it.
    penalised: bool,
}

/// In the order of [`Workspace::tensors`].
pub struct Parameters(pub Vec<Parameter>);

/// The scales that depend on the model.
struct Scales {
    /// `[hooks, 1, H]`: equalises the dimensions of a normalised residual.
    probe: Tensor,
    /// `[hooks, 1, H]`: the same for an unnormalised residual.
    read: Tensor,
    /// `[hooks, 1, 1]`: the size of a residual's median dimension.
    write: Tensor,
    /// `[hooks, 2 kv_heads]`: the size of real keys and values.
    head: Tensor,
    /// `[2 KV]`: how fast each dimension of an entry learns.
    speed: Tensor,
    /// `[hooks, 1, 2 KV]`: the product of the last two.
    entry: Tensor,
}

fn mean_square(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32
}

/// Each column's root mean square.
fn column_sizes<'a>(rows: impl Iterator<Item = &'a [f32]>, width: usize) -> Vec<f32> {
    let (mut sums, mut count) = (vec![0.0_f64; width], 0.0_f64);
    for row in rows {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
        count += 1.0;
    }
    sums.into_iter().map(|sum| ((sum / count).sqrt() as f32).max(MIN_SCALE)).collect()
}

impl Scales {
    fn measure(spec: &ModelSpec, layers: &[usize], corpus: &Corpus) -> Result<Self> {
        let (hooks, hidden, size) = (layers.len(), spec.hidden_size, spec.head_dim);
        let (heads, width) = (2 * spec.kv_heads, 2 * spec.kv_heads * size);
        let steps = corpus.steps.iter().map(|step| step.residuals.as_slice());
        let residuals = column_sizes(steps.filter(|step| !step.is_empty()), hooks * hidden);
        let (mut probe, mut read) = (Vec::<f32>::new(), Vec::<f32>::new());
        let (mut write, mut head) = (Vec::<f32>::new(), Vec::<f32>::new());
        for (sizes, &layer) in residuals.chunks_exact(hidden).zip(layers) {
            let mut sorted = sizes.to_vec();
            sorted.sort_by(f32::total_cmp);
            let (median, whole) = (sorted[hidden / 2], mean_square(sizes).sqrt());
            let even = sizes.iter().map(|size| (size.max(median) * (hidden as f32).sqrt()).recip());
            probe.extend(even.clone().map(|scale| scale * whole));
            read.extend(even);
            write.push(median);
            let real = column_sizes(corpus.cache[layer].chunks_exact(width), width);
            head.extend(real.chunks_exact(size).map(|head| mean_square(head).sqrt()));
        }
        let speed = |at: usize| {
            let turn = spec.rope.frequencies[at % (size / 2)] * HORIZON;
            if at < width / 2 { KEY_SPEED / turn.max(1.0).sqrt() } else { VALUE_SPEED }
        };
        let entry = (0..hooks * width).map(|at| head[at / size] * speed(at % width)).collect();
        Ok(Self {
            probe: tensor(probe, (hooks, 1, hidden))?,
            read: tensor(read, (hooks, 1, hidden))?,
            write: tensor(write, (hooks, 1, 1))?,
            head: tensor(head, (hooks, heads))?,
            speed: tensor((0..width).map(speed).collect(), width)?,
            entry: tensor(entry, (hooks, 1, width))?,
        })
    }
}

/// A variable of uniform numbers with this mean and standard deviation.
pub fn random(rng: &mut SmallRng, shape: &[usize], mean: f32, std: f32) -> Result<Var> {
    let (count, width) = (shape.iter().product::<usize>(), std * 12.0_f32.sqrt());
    let values = (0..count).map(|_| mean + (rng.random::<f32>() - 0.5) * width).collect();
    Var::from_tensor(&tensor(values, shape)?)
}

impl Parameters {
    /// An adapter that starts by changing almost nothing: its delta is zero, and its entries are
    /// small and far down in every softmax.
    pub fn new(
        spec: &ModelSpec,
        hooking: &HookSettings,
        settings: &Settings,
        corpus: &Corpus,
        rng: &mut SmallRng,
    ) -> Result<Self> {
        use Group::{Delta, Entries, Slots};

        let WorkspaceShape { probe_dim, slots, slot_dim, .. } = hooking.shape;
        let (hooks, hidden, nvirt, rank) =
            (hooking.layers.len(), spec.hidden_size, hooking.nvirt, settings.rank);
        let (heads, width) = (2 * spec.kv_heads, 2 * spec.kv_heads * spec.head_dim);
        let projectors = if settings.shared_projector { 1 } else { hooks };
        let scales = Scales::measure(spec, &hooking.layers, corpus)?;
        let fixed = |scale: f32| tensor(vec![scale], 1);
        let over = |inputs: usize| fixed((inputs as f32).sqrt().recip());
        let projector = scales.speed.unsqueeze(1)?.affine(2.0 / slot_dim as f64, 0.0)?;

        // The group, the shape, the variable's mean and deviation, the scale, and L2.
        let table = [
            (Slots, vec![hooks, probe_dim, hidden], 0.0, 1.0, scales.probe, false),
            (Slots, vec![slots, slot_dim], 0.0, 0.5, fixed(1.0)?, false),
            (Slots, vec![probe_dim, slot_dim], 0.0, 1.0, over(slot_dim)?, false),
            (
                Slots,
                vec![2 * slot_dim, probe_dim + slot_dim],
                0.0,
                1.0,
                over(probe_dim + slot_dim)?,
                false,
            ),
            (Slots, vec![2 * slot_dim], 0.0, 0.0, fixed(4.0)?, false),
            (Entries, vec![nvirt, slots], 0.0, 2.0, over(4 * slots)?, false),
            (Entries, vec![projectors, width, slot_dim], 0.0, 0.5, projector, true),
            (Entries, vec![hooks, heads], 5.0, 0.0, scales.head.affine(0.2, 0.0)?, false),
            (Entries, vec![hooks, nvirt, width], 0.0, 0.3, scales.entry, true),
            (Entries, vec![hooks], settings.logit_bias, 0.0, fixed(1.0)?, false),
            (Delta, vec![hooks, rank, hidden], 0.0, 2.0, scales.read.affine(0.5, 0.0)?, false),
            (Delta, vec![hooks, rank, slot_dim], 0.0, 1.0, over(slot_dim)?, false),
            (Delta, vec![hooks, rank], 0.0, 0.0, fixed(1.0)?, false),
            (Delta, vec![hooks, rank, hidden], 0.0, 0.0, scales.write.affine(0.15, 0.0)?, false),
            (Delta, vec![hooks], 2.0, 0.0, fixed(0.5)?, false),
        ];
        let mut parameters = Vec::new();
        for (group, shape, mean, std, scale, penalised) in table {
            parameters.push(Parameter {
                group,
                variable: random(rng, &shape, mean, std)?,
                scale,
                penalised,
            });
        }
        Ok(Self(parameters))
    }

    /// The workspace's tensors, inside the graph or outside it.
    fn tensors(&self, tracked: bool) -> Result<Vec<Tensor>> {
        let scaled = |parameter: &Parameter| {
            let variable = parameter.variable.as_tensor();
            let variable = if tracked { variable.clone() } else { variable.detach() };
            variable.broadcast_mul(&parameter.scale)
        };
        self.0.iter().map(scaled).collect()
    }

    pub fn latent(&self, hooking: &HookSettings, tracked: bool) -> Result<WorkspaceTensors> {
        Ok(WorkspaceTensors::new(&self.tensors(tracked)?, hooking.shape.iterations))
    }

    /// The sum of the mean squares of the variables that make entries.
    pub fn entry_size(&self) -> Result<Tensor> {
        let penalised = self.0.iter().filter(|parameter| parameter.penalised);
        let sizes = penalised.map(|parameter| parameter.variable.sqr()?.mean_all());
        Tensor::stack(&sizes.collect::<Result<Vec<Tensor>>>()?, 0)?.sum_all()
    }

    pub fn workspace(&self, hooking: &HookSettings, rank: usize) -> Result<Workspace> {
        let tensors = self.tensors(false)?.iter().map(to_floats).collect::<Result<Vec<_>>>()?;
        let mut tensors = tensors.into_iter();
        let mut next = || tensors.next().unwrap_or_default();
        Ok(Workspace {
            shape: hooking.shape,
            layers: hooking.layers.clone(),
            probes: next(),
            initial: next(),
            query: next(),
            update: next(),
            update_bias: next(),
            adapter: Some(Adapter {
                nvirt: hooking.nvirt,
                rank,
                mix: next(),
                projector: next(),
                head_scale: next(),
                entry_bias: next(),
                logit_bias: next(),
                delta_in: next(),
                delta_gate: next(),
                delta_gate_bias: next(),
                delta_out: next(),
                layer_gate: next(),
            }),
        })
    }
}
