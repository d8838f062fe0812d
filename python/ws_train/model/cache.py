"""What a student keeps of the tokens that it has read."""

from torch import Tensor

# A TPA layer's four factors of keys and values, or a KDA layer's state and its convolution's last inputs.
# The first axis of each is the batch.
Memory = tuple[Tensor, ...]


class LayerCache:
    """One layer's memory, which is empty before the first token."""

    def __init__(self) -> None:
        self.memory: Memory = ()


class HybridCache:
    """One cache for TPA and KDA layers. Only a TPA layer with full attention grows past its window."""

    # `generate` asks these. A KDA state cannot give tokens back.
    is_compileable = False
    is_croppable = False

    def __init__(self, layers: int) -> None:
        self.layers = [LayerCache() for _ in range(layers)]
        self.tokens = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The tokens read so far, padding included."""
        return self.tokens

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keeps these rows of the batch, for beam search."""
        for layer in self.layers:
            layer.memory = tuple(part[beam_idx.to(part.device)] for part in layer.memory)
