//! The Python files with which transformers runs a student's folder.

macro_rules! embedded {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../../../python/ws_train/model/", $name)))),*]
    };
}

/// The name and text of each module of `python/ws_train/model`.
pub const MODEL_CODE: &[(&str, &str)] = embedded![
    "attention.py",
    "cache.py",
    "decoder.py",
    "delta_rule.py",
    "feed_forward.py",
    "frame.py",
    "kda.py",
    "modeling_ws_student.py",
    "mxfp4.py",
    "norm.py",
    "spec.py",
];
