"""Writes a student as a folder that the server and transformers load. Experts that are still MXFP4 stay so."""

import json
import shutil
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .. import model
from ..events import Refusal
from ..files import flush
from ..network import INDEX, WEIGHTS, Folder, Network
from .parallel import whole

SHARD_BYTES = 2_000_000_000
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
AUTO_MAP = {
    "AutoConfig": "modeling_ws_student.WsStudentConfig",
    "AutoModelForCausalLM": "modeling_ws_student.WsStudentForCausalLM",
}


class Export:
    """A student, and the files that it keeps from the folder that it came from."""

    def __init__(self, student: Network, origin: Folder) -> None:
        self.student, self.config = student, origin.config
        paths = [origin.path / name for name in TOKENIZER_FILES]
        self.files = {path.name: path.read_bytes() for path in paths if path.exists()}
        code = [file for file in resources.files(model).iterdir() if file.name.endswith(".py")]
        self.files |= {file.name: file.read_bytes() for file in code if file.name != "__init__.py"}

    def write(self, out: Path, writer: bool) -> None:
        """Replaces a folder. Every process must call it, to give its shards to the one that is the `writer`."""
        draft = out.with_name(f"{out.name}.partial")
        if not writer:
            for _ in self._shards():
                pass
            return
        try:
            for stale in [out, *out.parent.glob(f"{draft.name}*")]:
                if stale.exists():
                    shutil.rmtree(stale)
            draft.mkdir(parents=True)
            self._fill(draft)
            for path in draft.iterdir():
                flush(path)
            draft.rename(out)
        except (OSError, SafetensorError) as cause:
            shutil.rmtree(draft, ignore_errors=True)
            raise Refusal(f"cannot write {out}: {cause}") from cause

    def _groups(self) -> list[dict[str, Tensor]]:
        """The tensors of each file."""
        groups: list[dict[str, Tensor]] = [{}]
        filled = 0
        for name, tensor in self.student.state_dict().items():
            size = tensor.numel() * (2 if tensor.is_floating_point() else 1)
            if groups[-1] and filled + size > SHARD_BYTES:
                groups.append({})
                filled = 0
            groups[-1][name] = tensor
            filled += size
        return groups

    def _shards(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        groups = self._groups()
        for number, group in enumerate(groups, 1):
            rounded = {name: own.to(torch.bfloat16) if own.is_floating_point() else own for name, own in group.items()}
            file = WEIGHTS if len(groups) == 1 else f"model-{number:05}-of-{len(groups):05}.safetensors"
            yield file, {name: whole(tensor).contiguous().cpu() for name, tensor in rounded.items()}

    def _fill(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        weight_map: dict[str, str] = {}
        total = 0
        for file, tensors in self._shards():
            save_file(tensors, folder / file, {"format": "pt"})
            # safetensors makes its files private to their owner.
            shutil.copymode(folder / "tokenizer.json", folder / file)
            weight_map |= dict.fromkeys(tensors, file)
            total += sum(tensor.nbytes for tensor in tensors.values())
        if WEIGHTS not in weight_map.values():
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
        config = {
            key: value for key, value in self.config.items() if key not in ("quantization_config", "packed_experts")
        }
        config |= {"auto_map": AUTO_MAP, "dtype": "bfloat16", "torch_dtype": "bfloat16"}
        config["tie_word_embeddings"] = self.student.spec.tied
        if any(name.endswith("_blocks") for name in weight_map):
            config["quantization_config"] = {"quant_method": "mxfp4"}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
