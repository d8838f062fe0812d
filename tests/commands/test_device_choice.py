"""A GPU that cannot be used is passed over by `--device auto`, and refused by `--device cuda`, with the cause."""

import subprocess

import pytest

from support import families, run

DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int device) { strncpy(name, NAME, length); return 0; }
/* Attributes 75 and 76 are the two parts of the compute capability. */
int cuDeviceGetAttribute(int *value, int which, int device) {
    *value = which == 75 ? SM / 10 : which == 76 ? SM % 10 : 1;
    return 0;
}
/* A GPU that is taken into use fails. */
int cuDevicePrimaryCtxRetain(void **context, int device) { return 999; }
int cuGetErrorName(int error, const char **text) { *text = "STUB"; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "the stub was used"; return 0; }
"""
NVRTC = """
int nvrtcVersion(int *major, int *minor) { *major = VERSION / 1000; *minor = VERSION % 1000 / 10; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 2; return 0; }
int nvrtcGetSupportedArchs(int *architectures) { architectures[0] = 75; architectures[1] = 90; return 0; }
"""
UNUSED = "CreateProgram CompileProgram DestroyProgram GetProgramLogSize GetProgramLog GetCUBINSize GetCUBIN"
NVRTC += "".join(f"int nvrtc{name}(void) {{ return 11; }}\n" for name in UNUSED.split())

# A GPU's name and compute capability, the driver's CUDA, NVRTC's, and the cause.
UNUSABLE = {
    "NVRTC 12.0": ("H100", 90, 12040, 12000, "NVRTC 12.0 is too old"),
    "NVRTC 13 on a driver for 12": ("H100", 90, 12040, 13000, "NVRTC 13.0 needs a driver for CUDA 13"),
    "T4": ("Tesla T4", 75, 12040, 12040, "Tesla T4 has compute capability 7.5"),
    "a GPU newer than NVRTC": ("B200", 100, 13000, 12040, "NVRTC 12.4 cannot compile for this GPU"),
}


def machine(folder, name: str, sm: int, driver: int, nvrtc: int) -> dict[str, str]:
    """The environment in which stubs of NVIDIA's libraries describe such a machine."""
    for file, source, version in [("libcuda.so", DRIVER, driver), ("libnvrtc.so", NVRTC, nvrtc)]:
        defined = [f'-DNAME="{name}"', f"-DSM={sm}", f"-DVERSION={version}"]
        command = ["cc", "-shared", "-fPIC", *defined, "-x", "c", "-", "-o", folder / file]
        subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "WS_NVRTC": str(folder / "libnvrtc.so")}


def serve_to_its_end(model, device: str, folder, env: dict[str, str]) -> str:
    result = run("serve", "--port", 0, "--model", model, "--device", device, "--data", folder / "data", env=env)
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.mark.parametrize("case", UNUSABLE)
def test_auto_serves_on_the_cpu_and_says_why(serve, tiny_llama, tmp_path, case):
    *parts, cause = UNUSABLE[case]
    server = serve(tiny_llama, device="auto", env=machine(tmp_path, *parts))
    assert server.complete("Moss", max_tokens=1)["usage"]["completion_tokens"] == 1
    [line] = (line for line in server.logs().splitlines() if "the model runs on the CPU" in line)
    assert cause in line


@pytest.mark.parametrize("case", UNUSABLE)
def test_cuda_fails_with_the_cause(tiny_llama, tmp_path, case):
    *parts, cause = UNUSABLE[case]
    assert cause in serve_to_its_end(tiny_llama, "cuda", tmp_path, machine(tmp_path, *parts))


def test_auto_takes_a_gpu_that_nothing_speaks_against(tiny_gpt_oss, tmp_path):
    env = machine(tmp_path, "H100", 90, 12040, 12010)
    assert "the stub was used" in serve_to_its_end(tiny_gpt_oss, "auto", tmp_path, env)


def test_a_model_that_only_the_cpu_can_run_is_kept_off_a_usable_gpu(serve, tmp_path):
    model, env = (
        families.save(families.qwen3(head_dim=48), tmp_path / "qwen3"),
        machine(tmp_path, "H100", 90, 12040, 12010),
    )
    cause = "the CUDA backend expects heads of"
    assert cause in serve_to_its_end(model, "cuda", tmp_path, env)
    assert cause in serve(model, device="auto", env=env).logs()
