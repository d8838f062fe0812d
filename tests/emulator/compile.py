"""Compiles a kernel's CUDA source for the emulator: `compile.py SOURCE LIBRARY`."""

import os
import re
import subprocess
import sys
from pathlib import Path

# The start of an instruction, and the C++ that does its work. `%N` is an operand, as in PTX.
INSTRUCTIONS = {
    "griddepcontrol": "",
    "prefetch": "",
    "cp.async.bulk.prefetch": "",
    "fence": "",
    "createpolicy": "",
    "wgmma.fence": "",
    "wgmma.commit_group": "",
    "wgmma.wait_group": "",
    "mov.u64 %0, %%globaltimer": "%0 = 0",
    "cvt.rn.satfinite.f16x2.f32": "%0 = ptx::narrow(ptx::saturate(%2), ptx::saturate(%1))",
    "{.reg .b16 l, h": "%0 = ptx::widen(%2).x, %1 = ptx::widen(%2).y",
    "ex2.approx": "%0 = exp2f(%1)",
    "lg2.approx": "%0 = log2f(%1)",
    "mov.b32 %0, {%1, %1}": "%0 = %1 * 0x10001u",
    "mul.f16x2": "%0 = ptx::fma(%0, %1, 0x80008000)",
    "sub.f16x2": "%0 = ptx::fma(%1, 0xbc00bc00, %0)",
    "fma.rn.f16x2": "%0 = ptx::fma(%0, %1, %2)",
    "lop3.b32 %0, %1, %2, %3, 0xe4": "%0 = %1 & %3 | %2 & ~%3",
    "lop3.b32 %0, %1, %2, %3, 0xea": "%0 = %1 & %2 | %3",
    "mma.sync.aligned.m16n8k16": "unsigned a_[] = {%4, %5, %6, %7}; warp_mma(&%0, a_, %8, %9)",
    "ldmatrix.sync.aligned.m8n8.x4.shared": "*(uint4*)&%0 = ptx::load_matrices(%4)",
    "cp.async.cg.shared.global": "queue_copy(ptx::shared<char>(%0), %1)",
    "cp.async.commit_group": "commit_queued()",
    "cp.async.wait_group": "land_queued(%0)",
    "cp.async.bulk.shared": "ptx::copy_bulk(%0, %1, %2, %3)",
    "bar.sync": "meet_block(%0, %1, false)",
    "mbarrier.init": "*ptx::shared<ptx::MBarrier>(%0) = {%1, %1}",
    "mbarrier.arrive.shared": "ptx::shared<ptx::MBarrier>(%0)->settle(1, 0)",
    "mbarrier.arrive.expect_tx": "ptx::shared<ptx::MBarrier>(%0)->settle(1, %1)",
    "{.reg .pred p; mbarrier.try_wait.parity": ("if (!(%0 = ptx::shared<ptx::MBarrier>(%1)->phase != %2)) spin()"),
    "ld.relaxed.gpu.global.u32": "spin(), %0 = *(const unsigned*)%1",
    "st.relaxed.gpu.global.u16": "*%0 = %1",
    # The macro for a load's cache policy comes before these.
    ".L2::256B.v4.u32": "*(uint4*)&%0 = *(const uint4*)%4",
    ".v2.u32": "*(uint2*)&%0 = *(const uint2*)%2",
    ".u32": "%0 = *(const unsigned*)%1",
}
NESTED = r"[^()]*"
for _ in range(3):
    NESTED = rf"(?:[^()]|\({NESTED}\))*"
STATEMENT = re.compile(rf'\basm(?: volatile)?\(\w* ?"([^"]*)"({NESTED})\);')
OPERAND = re.compile(rf'"[=+]?[a-z]"\(({NESTED})\)')
DYNAMIC = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?(\w+) (\w+)\[\];")
ENTRY = """
extern "C" void enter(void** parameters) { ptx::call(kernel, parameters); }
extern "C" unsigned long argument_bytes() { return ptx::size_of_arguments(kernel); }
"""


def emulate(statement):
    text, operands = statement[1], OPERAND.findall(statement[2])
    if text.startswith("wgmma.mma_async"):
        code = f"warp_wgmma(&%0, {len(operands) - 5}, &{operands[-5]}, {operands[-1]})"
    else:
        known = (code for start, code in INSTRUCTIONS.items() if text.startswith(start))
        code = next(known, None) if text else ""
    if code is None:
        sys.exit(f"the emulator does not know this instruction: {text}")
    code = re.sub(r"%(\d)", lambda number: f"({operands[int(number[1])]})", code)
    return f"do {{ {code}; }} while (0);" + "\n" * statement[0].count("\n")


def main(source, library):
    text = Path(source).read_text().replace("\\\n", " ")
    text = re.sub(r'_Pragma\("[^"]*"\)', "", STATEMENT.sub(emulate, text))
    text = DYNAMIC.sub(r"\1* const \2 = (\1*)shared_memory;", text)
    flags = "-std=c++20 -O1 -w -fpermissive -Wno-narrowing -fno-strict-aliasing -fno-gnu-unique"
    flags += " -mf16c -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    partial = f"{library}.{os.getpid()}"
    subprocess.run(
        ["g++", *flags.split(), "-shared", "-fPIC", "-Wl,-Bsymbolic", "-pipe", "-o", partial]
        + ["-include", Path(__file__).with_name("device.h"), "-x", "c++", "-", "-x", "none"]
        + [Path(source).with_name("libcuda.so")],
        input=text + ENTRY,
        text=True,
        check=True,
    )
    os.replace(partial, library)


if __name__ == "__main__":
    main(*sys.argv[1:])
