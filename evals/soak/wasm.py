"""Assembles a controller around a few instructions, so that the soak needs no WebAssembly toolchain."""

from collections.abc import Iterator
from pathlib import Path

BUILT_IN = Path(__file__).resolve().parents[2] / "guests/built/controller/default.wasm"

HEADER = b"\0asm\x01\0\0\0"
CUSTOM, TYPES, FUNCTIONS, MEMORIES, EXPORTS, CODE = 0, 1, 3, 5, 7, 10
I32, F32 = b"\x7f", b"\x7d"

UNREACHABLE, LOOP, REPEAT, END = b"\x00", b"\x03\x40", b"\x0c\x00", b"\x0b"
IF, FIRST_PARAMETER, EQUAL, MULTIPLY = b"\x04\x40", b"\x20\x00", b"\x46", b"\x6c"
MEMORY_GROW, MEMORY_FILL = b"\x40\x00", b"\xfc\x0b\x00"


def constant(value: int) -> bytes:
    """`i32.const`, for a value that is not negative."""
    encoded = _number(value)
    # It is read as signed, so a set top bit needs a byte of zeros above it.
    return b"\x41" + (encoded[:-1] + bytes([encoded[-1] | 0x80, 0]) if encoded[-1] & 0x40 else encoded)


def controller(step: int, instructions: bytes) -> bytes:
    """A module that runs `instructions` at that step, and otherwise does nothing."""
    at_step = FIRST_PARAMETER + constant(step) + EQUAL + IF + instructions + END
    # Each export's parameters, results and body. Address 0 holds zeros, which `start` gives as its `ok`.
    functions = {
        b"cabi_realloc": (I32 * 4, I32, constant(4096)),
        b"ws:host/lifecycle@1.0.0#start": (I32 * 2, I32, constant(0)),
        b"ws:host/control@1.0.0#step": (I32 * 2 + F32 * 2, b"", at_step),
        b"ws:host/control@1.0.0#finish": (I32 * 2, b"", b""),
    }
    exports = [_sized(name) + b"\0" + _number(index) for index, name in enumerate(functions)]
    sections = {
        TYPES: [b"\x60" + _sized(takes) + _sized(gives) for takes, gives, _ in functions.values()],
        FUNCTIONS: [_number(index) for index in range(len(functions))],
        MEMORIES: [b"\0\x01"],
        EXPORTS: [*exports, _sized(b"memory") + b"\x02\0"],
        CODE: [_sized(b"\0" + body + END) for _, _, body in functions.values()],
    }
    parts = [bytes([kind]) + _sized(_number(len(items)) + b"".join(items)) for kind, items in sections.items()]
    return b"".join([HEADER, *parts, *_world_sections(BUILT_IN.read_bytes())])


def _world_sections(module: bytes) -> Iterator[bytes]:
    """The custom sections in which a module's bindings name its world."""
    start = len(HEADER)
    while start < len(module):
        size, content = _read_number(module, start + 1)
        if module[start] == CUSTOM and module.startswith(b"component-type", _read_number(module, content)[1]):
            yield module[start : content + size]
        start = content + size


def _number(value: int) -> bytes:
    """Unsigned LEB128."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _number(value >> 7)


def _read_number(data: bytes, at: int) -> tuple[int, int]:
    """The number at that offset, and the offset after it."""
    if data[at] < 0x80:
        return data[at], at + 1
    rest, after = _read_number(data, at + 1)
    return data[at] & 0x7F | rest << 7, after


def _sized(content: bytes) -> bytes:
    return _number(len(content)) + content
