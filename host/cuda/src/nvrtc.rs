//! NVIDIA's run-time compiler. cudarc's loader is fixed to one major version and takes no path, so
//! the library is opened here.

use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;
use ws_core::BackendError;
use ws_core::files::path_variable;

use crate::driver::Result;

type Program = *mut c_void;
type Texts = *const *const c_char;
type SizeFn = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type CopyFn = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub struct Nvrtc {
    pub version: (c_int, c_int),
    /// The compute capabilities that it compiles for, as in 90.
    architectures: Vec<c_int>,
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (SizeFn, CopyFn),
    cubin: (SizeFn, CopyFn),
    _library: Library,
    _builtins: Vec<Library>,
}

fn candidates() -> Vec<PathBuf> {
    if let Some(path) = path_variable("WS_NVRTC") {
        return vec![path];
    }
    let toolkit = path_variable("CUDA_HOME").unwrap_or_else(|| "/usr/local/cuda".into());
    let folders = [PathBuf::new(), toolkit.join("lib64")];
    let names = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];
    let binary = std::env::current_exe().unwrap_or_default();
    let mut paths = binary.ancestors().nth(2).map(in_python_prefix).unwrap_or_default();
    paths.extend(folders.iter().flat_map(|folder| names.map(|name| folder.join(name))));
    paths
}

/// The libraries of the wheel's `cuda` and `cuda12` extras, where the binary is `prefix/bin/ws-host`.
fn in_python_prefix(prefix: &Path) -> Vec<PathBuf> {
    let pythons: BTreeSet<PathBuf> = ["lib", "lib64"]
        .into_iter()
        .filter_map(|lib| prefix.join(lib).read_dir().ok())
        .flatten()
        .filter_map(|entry| entry.ok())
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"))
        .map(|entry| entry.path())
        .collect();
    let mut paths = Vec::new();
    for library in ["nvidia/cu13/lib/libnvrtc.so.13", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"] {
        for packages in ["site-packages", "dist-packages"] {
            paths.extend(pythons.iter().map(|python| python.join(packages).join(library)));
        }
    }
    paths.retain(|path| path.is_file());
    paths
}

impl Nvrtc {
    /// The first library that can compile for this chip, and whose code this driver can load.
    pub fn find(sm: u32, driver_version: i32) -> Result<&'static Self> {
        static LOADED: OnceLock<Vec<Nvrtc>> = OnceLock::new();
        let mut problems = BTreeSet::new();
        for nvrtc in
            LOADED.get_or_init(|| candidates().into_iter().filter_map(Self::open).collect())
        {
            let Some(problem) = nvrtc.problem(sm, driver_version) else { return Ok(nvrtc) };
            let (major, minor) = nvrtc.version;
            problems.insert(format!("NVRTC {major}.{minor} {problem}"));
        }
        if problems.is_empty() {
            problems.insert(format!("NVRTC was not found (tried {:?})", candidates()));
        }
        let advice = match driver_version {
            ..12000 => "update the NVIDIA driver to 525 or later",
            12000..13000 => {
                "install the wheel's `cuda12` extra, or name CUDA 12's libnvrtc.so in WS_NVRTC"
            }
            _ => {
                "install the wheel's `cuda` extra or the CUDA toolkit, or name a libnvrtc.so in WS_NVRTC"
            }
        };
        let problems = Vec::from_iter(problems).join("; ");
        Err(BackendError::Unavailable(format!("{problems}; {advice}")))
    }

    fn problem(&self, sm: u32, driver_version: i32) -> Option<String> {
        let (major, newest) = (self.version.0, driver_version / 1000);
        // 12.0 lacks `cvt.satfinite` for F16.
        if self.version < (12, 1) {
            Some("is too old, since the kernels need 12.1 or later".into())
        } else if major > newest {
            Some(format!("needs a driver for CUDA {major}, and this one is for CUDA {newest}"))
        } else if !self.architectures.contains(&(sm as c_int)) {
            Some(format!("cannot compile for this GPU, which is sm_{sm}"))
        } else {
            None
        }
    }

    fn open(path: PathBuf) -> Option<Self> {
        // SAFETY: the library is NVIDIA's, the signatures are those of nvrtc.h, and the function
        // pointers are stored beside the library that they point into.
        unsafe {
            let library = Library::new(path.as_os_str()).ok()?;
            // NVRTC opens its built-ins by name, and some versions do not look beside themselves.
            let beside = path.parent().and_then(|folder| folder.read_dir().ok());
            let builtins = (beside.into_iter().flatten().flatten())
                .filter(|file| {
                    file.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so.")
                })
                .filter_map(|file| Library::new(file.path().as_os_str()).ok())
                .collect();
            let mut version = (0, 0);
            library
                .get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")
                .ok()?(&mut version.0, &mut version.1);
            let fill = |name: &str, target: *mut c_int| {
                Some(library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name).ok()?(target))
            };
            let mut count = 0;
            fill("nvrtcGetNumSupportedArchs", &mut count)?;
            let mut architectures = vec![0; usize::try_from(count).ok()?];
            fill("nvrtcGetSupportedArchs", architectures.as_mut_ptr())?;
            Some(Self {
                version,
                architectures,
                create: *library.get("nvrtcCreateProgram").ok()?,
                compile: *library.get("nvrtcCompileProgram").ok()?,
                destroy: *library.get("nvrtcDestroyProgram").ok()?,
                log: (
                    *library.get("nvrtcGetProgramLogSize").ok()?,
                    *library.get("nvrtcGetProgramLog").ok()?,
                ),
                cubin: (
                    *library.get("nvrtcGetCUBINSize").ok()?,
                    *library.get("nvrtcGetCUBIN").ok()?,
                ),
                _library: library,
                _builtins: builtins,
            })
        }
    }

    /// Returns machine code and the compiler's report on it.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<(Vec<u8>, String)> {
        let failure = |cause: String| {
            BackendError::Device(format!("NVRTC could not compile a kernel: {cause}"))
        };
        let text = |text: &str| CString::new(text).map_err(|error| failure(error.to_string()));
        let source = text(source)?;
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, each output is as large as NVRTC says it must be,
        // and the program is destroyed once, after its last use.
        unsafe {
            let status = (self.create)(
                &mut program,
                source.as_ptr(),
                c"kernel.cu".as_ptr(),
                0,
                null(),
                null(),
            );
            if status != 0 {
                return Err(failure(format!("status {status}")));
            }
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let read = |(size_of, copy): (SizeFn, CopyFn)| {
                let mut size = 0;
                size_of(program, &mut size);
                let mut bytes = vec![0; size];
                if size > 0 {
                    copy(program, bytes.as_mut_ptr());
                }
                bytes
            };
            let log = String::from_utf8_lossy(&read(self.log)).trim_end_matches('\0').to_owned();
            let result = if status == 0 {
                Ok((read(self.cubin), log))
            } else {
                Err(failure(format!("status {status}\n{log}")))
            };
            (self.destroy)(&mut program);
            result
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::in_python_prefix;

    #[test]
    fn the_extras_are_found_in_a_python_environment_newest_first() {
        let prefix = std::env::temp_dir().join(format!("ws-nvrtc-{}", std::process::id()));
        assert!(in_python_prefix(&prefix).is_empty());
        let libraries = [
            prefix.join("lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13"),
            prefix.join("lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ];
        for library in &libraries {
            fs::create_dir_all(library.parent().unwrap()).unwrap();
            fs::write(library, "").unwrap();
        }
        let found = in_python_prefix(&prefix);
        fs::remove_dir_all(&prefix).unwrap();
        assert_eq!(found, libraries);
    }
}
