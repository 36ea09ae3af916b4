"""The shapes of models, and the built-in Llamas."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Preset:
    width: int
    layers: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    batch_size: int
    seq_len: int
    lr: float
    tied: bool = False
    recomputes: bool = False
    """Keeps only each layer's input for backward, which computes the rest again."""
    copy: Path | None = None
    """A pretrained model's folder in the run directory."""
    counted: int | None = None
    """Its parameters."""
    longest: int | None = None
    """The longest sequence that it takes."""

    @property
    def token_bytes(self) -> int:
        """The built-in models read bytes, whatever their vocabulary."""
        return 1 if self.copy is None else 2 if self.vocabulary <= 1 << 16 else 4

    @property
    def parameters(self) -> int:
        if self.counted is not None:
            return self.counted
        kv_width = self.width // self.heads * self.kv_heads
        layer = self.width * (2 * self.width + 2 * kv_width + 3 * self.ffn + 2)
        embeddings = self.vocabulary * self.width * (1 if self.tied else 2)
        return self.layers * layer + embeddings + self.width


PRESETS = {
    "tiny": Preset(128, 4, 4, 2, 384, 256, batch_size=4, seq_len=128, lr=3e-3),
    "small": Preset(512, 8, 8, 4, 1536, 256, batch_size=4, seq_len=256, lr=1e-3),
    "llama3-1b": Preset(
        2048, 16, 32, 8, 8192, 128_256, batch_size=1, seq_len=2048, lr=4e-4, tied=True
    ),
    "llama3-8b": Preset(
        4096, 32, 32, 8, 14_336, 128_256, batch_size=1, seq_len=2048, lr=3e-4, recomputes=True
    ),
}
