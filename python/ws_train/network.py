"""Loads a Hugging Face folder as a frozen model. MXFP4 experts stay packed."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from .events import Refusal
from .model.decoder import Decoder
from .model.spec import Spec, read_spec

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Network(nn.Module):
    """A decoder and its head, under the names that their tensors have in a folder."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, self.model = spec, Decoder(spec)
        self.lm_head = None if spec.tied else nn.Linear(spec.hidden_size, spec.vocab_size, bias=False)

    @classmethod
    def hollow(cls, spec: Spec) -> "Network":
        """One whose tensors have shapes and no values."""
        with torch.device("meta"):
            return cls(spec).requires_grad_(False)

    @property
    def head(self) -> Tensor:
        """`[vocabulary, hidden]`."""
        return (self.lm_head or self.model.embed_tokens).weight

    def size_bytes(self, dtype: torch.dtype) -> int:
        """The memory that it takes with its floats in this type."""
        tensors = self.state_dict().values()
        return sum(own.numel() * (dtype.itemsize if own.is_floating_point() else 1) for own in tensors)


class Folder:
    """A model's configuration, and its tensors on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.config: dict[str, Any] = json.loads((path / "config.json").read_text(encoding="utf-8-sig"))
            names = [WEIGHTS]
            if not (path / WEIGHTS).exists() and (path / INDEX).exists():
                names = sorted(set(json.loads((path / INDEX).read_text(encoding="utf-8-sig"))["weight_map"].values()))
            files = [safe_open(path / name, "pt") for name in names]
            self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it is no mapping)
            spec = read_spec(self.config, packed=any(name.endswith("_blocks") for name in self._files))
        except KeyError as cause:
            raise Refusal(f"cannot load {path}: {cause} is missing from its configuration") from cause
        except (OSError, ValueError, SafetensorError) as cause:
            raise Refusal(f"cannot load {path}: {cause}") from cause
        # As in the server, a head that is there is used.
        self.spec = replace(spec, tied=spec.tied and HEAD not in self._files)

    def tensor(self, name: str) -> Tensor:
        """A tensor as it is stored. Queries, keys and values are joined if they are stored apart."""
        if name not in self._files and ".qkv_proj." in name:
            return torch.cat([self.tensor(name.replace("qkv_proj", f"{part}_proj")) for part in "qkv"])
        if name not in self._files:
            raise Refusal(f"cannot load {self.path}: tensor `{name}` is missing")
        found: Tensor = self._files[name].get_tensor(name)
        return found

    def load(self, device: torch.device, dtype: torch.dtype, shared: dict[str, Tensor] | None = None) -> Network:
        """The model. `shared` has tensors to use as they are, and decides whether the experts are packed."""
        shared = shared or {}
        packed = self.spec.packed or any(name.endswith("_blocks") for name in shared)
        network, tensors = Network.hollow(replace(self.spec, packed=packed)), {}
        for name, place in network.state_dict().items():
            if name in shared:
                tensors[name] = shared[name]
                continue
            tensor = self.tensor(name)
            if tensor.squeeze().shape != place.squeeze().shape:
                shapes = f"expected shape {list(place.shape)}, found {list(tensor.shape)}"
                raise Refusal(f"cannot load {self.path}: tensor `{name}`: {shapes}")
            tensor = tensor.to(dtype) if place.is_floating_point() else tensor.view(torch.uint8)
            tensors[name] = tensor.to(device, copy=True).view(place.shape)
        for name in self._files.keys() - tensors.keys():
            if name.endswith(".bias") and not any(f".{part}_proj." in name for part in "qkv"):
                raise Refusal(f"cannot load {self.path}: it has `{name}`, which config.json does not declare")
        network.load_state_dict(tensors, assign=True)
        return network
