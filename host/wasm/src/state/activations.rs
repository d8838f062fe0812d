//! The imports of `activations`, turned into [`Call`]s.

use wasmtime::Result;
use ws_core::{Point, Site, Token};
use ws_engine::Positions;

use crate::activations::{ActivationCall, Change, Edit};
use crate::bindings::ws::host::activations as wit;
use crate::call::Call;
use crate::exact::Float;
use crate::state::State;

/// In the order of [`Site::ALL`].
const SITES: [wit::Site; 4] =
    [wit::Site::AttnOut, wit::Site::ResidMid, wit::Site::MlpOut, wit::Site::ResidPost];

fn point(wit::Point { layer, site }: wit::Point) -> Point {
    Point { layer: layer as usize, site: Site::ALL[site as usize] }
}

fn edit(wit::Edit { at, positions, change }: wit::Edit) -> Edit {
    let positions = match positions {
        wit::Positions::Reply => Positions::Reply,
        wit::Positions::All => Positions::All,
        wit::Positions::Only(listed) => Positions::Only(listed.into()),
    };
    let change = match change {
        wit::Change::Add(vector) => Change::Add(Float::wrap_all(vector)),
        wit::Change::Clamp((vector, value)) => Change::Clamp(Float::wrap_all(vector), Float(value)),
        wit::Change::Replace(vector) => Change::Replace(Float::wrap_all(vector)),
        wit::Change::Features((asset, values)) => Change::Features(
            asset,
            values.into_iter().map(|(at, value)| (at, Float(value))).collect(),
        ),
    };
    Edit { at: point(at), positions, change }
}

impl State {
    fn floats(&mut self, call: ActivationCall) -> Result<Vec<f32>> {
        Ok(Float::unwrap_all(fetch!(self, Call::Activations(call), Floats)))
    }

    fn ranked(&mut self, call: ActivationCall) -> Result<Vec<Vec<(u32, f32)>>> {
        let plain =
            |list: Vec<(u32, Float)>| list.into_iter().map(|(at, value)| (at, value.0)).collect();
        Ok(fetch!(self, Call::Activations(call), Ranked).into_iter().map(plain).collect())
    }
}

impl wit::Host for State {
    fn layers(&mut self) -> Result<u32> {
        Ok(fetch!(self, Call::Activations(ActivationCall::Layers), Count))
    }

    fn set_edits(&mut self, edits: Vec<wit::Edit>) -> Result<()> {
        let edits = edits.into_iter().map(edit).collect();
        self.command(Call::Activations(ActivationCall::SetEdits(edits)))
    }

    fn watch(&mut self, at: wit::Point, direction: Option<Vec<f32>>, prompt: bool) -> Result<u32> {
        let (at, direction) = (point(at), direction.map(Float::wrap_all));
        Ok(fetch!(self, Call::Activations(ActivationCall::Watch { at, direction, prompt }), Count))
    }

    fn reading(&mut self, readout: u32) -> Result<Vec<f32>> {
        self.floats(ActivationCall::Reading(readout))
    }

    fn prompt_reading(&mut self, readout: u32, first: u32, count: u32) -> Result<Vec<f32>> {
        self.floats(ActivationCall::PromptReading { readout, first, count })
    }

    fn prompt_tokens(&mut self) -> Result<Vec<Token>> {
        Ok(fetch!(self, Call::Activations(ActivationCall::PromptTokens), Tokens))
    }

    fn lens(&mut self, readouts: Vec<u32>, count: u8) -> Result<Vec<Vec<(Token, f32)>>> {
        self.ranked(ActivationCall::Lens(readouts, count))
    }

    fn open_sae(&mut self, asset: String) -> Result<Result<wit::Sae, String>> {
        let describe =
            |Point { layer, site }| wit::Point { layer: layer as u32, site: SITES[site as usize] };
        let opened = fetch!(self, Call::Activations(ActivationCall::OpenSae(asset)), Sae);
        Ok(opened.map(|(at, features)| wit::Sae { at: at.map(describe), features }))
    }

    fn features(
        &mut self,
        asset: String,
        readout: u32,
        prompt: bool,
        count: u8,
    ) -> Result<Vec<Vec<(u32, f32)>>> {
        self.ranked(ActivationCall::Features { asset, readout, prompt, count })
    }

    fn control_vector(&mut self, asset: String) -> Result<Result<Vec<(u32, Vec<f32>)>, String>> {
        let read =
            fetch!(self, Call::Activations(ActivationCall::ControlVector(asset)), Directions);
        Ok(read.map(|layers| {
            layers.into_iter().map(|(at, values)| (at, Float::unwrap_all(values))).collect()
        }))
    }
}
