//! Compiles kernels on demand, and caches them in memory and on disk.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::driver::{Address, Function, Gpu, Result};
use crate::nvrtc::Nvrtc;
use crate::source::{Kernel, Launch, Target};

pub struct KernelCache {
    gpu: Arc<Gpu>,
    nvrtc: &'static Nvrtc,
    target: Target,
    loaded: HashMap<Kernel, Function>,
}

impl KernelCache {
    pub fn new(gpu: &Arc<Gpu>, target: Target) -> Result<Self> {
        let nvrtc = Nvrtc::find(gpu.chip.sm, gpu.driver_version)?;
        Ok(Self { gpu: gpu.clone(), nvrtc, target, loaded: HashMap::new() })
    }

    /// Makes sure that the launches' kernels are loaded, compiling the missing ones in parallel.
    pub fn prepare(&mut self, launches: &[Launch]) -> Result<()> {
        let missing: HashSet<_> = launches
            .iter()
            .map(|launch| &launch.kernel)
            .filter(|kernel| !self.loaded.contains_key(kernel))
            .collect();
        if missing.is_empty() {
            return Ok(());
        }
        let (nvrtc, target) = (self.nvrtc, &self.target);
        let cubins = missing
            .into_par_iter()
            .map(|kernel| Ok((kernel, cubin(nvrtc, target, kernel)?)))
            .collect::<Result<Vec<_>>>()?;
        self.gpu.bind()?;
        for (kernel, cubin) in cubins {
            let function = Function::load(&self.gpu, &cubin, kernel.shared_bytes)?;
            self.loaded.insert(kernel.clone(), function);
        }
        Ok(())
    }

    /// Queues prepared launches. With `stamps`, launch `i` writes its start time to element `i` of
    /// that array.
    pub fn queue(&self, launches: &[Launch], stamps: Option<Address>) -> Result<()> {
        launches.iter().enumerate().try_for_each(|(index, launch)| {
            let stamp = stamps.map_or(0, |stamps| stamps + 8 * index as u64);
            // The first launch cannot overlap, since it must wait for the metadata's upload.
            self.gpu.launch(&self.loaded[&launch.kernel], launch, index > 0, stamp)
        })
    }
}

/// A cache file holds a digest and then the machine code, so a torn write is never loaded.
fn cubin(nvrtc: &Nvrtc, target: &Target, kernel: &Kernel) -> Result<Vec<u8>> {
    let source = target.source(kernel);
    let key = Sha256::digest(format!("{:?} {:?} {source}", nvrtc.version, target.options));
    let path: Option<PathBuf> =
        dirs::cache_dir().map(|cache| cache.join(format!("ws-host/kernels/{key:x}")));
    if let Some(stored) = path.as_ref().and_then(|path| std::fs::read(path).ok())
        && let Some((digest, cubin)) = stored.split_at_checked(32)
        && Sha256::digest(cubin)[..] == *digest
    {
        return Ok(cubin.to_vec());
    }
    let (cubin, report) = nvrtc.compile(&source, &target.options)?;
    tracing::debug!(?kernel, report, "compiled a kernel");
    if let Some(path) = path {
        let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
        if let Err(error) = folder
            .and_then(|()| std::fs::write(&path, [&Sha256::digest(&cubin)[..], &cubin].concat()))
        {
            tracing::debug!(%error, "a compiled kernel could not be cached");
        }
    }
    Ok(cubin)
}
