"""What the baseline loops share: `danaus train`'s model, optimizer and events, in plain PyTorch.

It runs in a peer's environment, so it imports nothing of Danaus.
"""

import json
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM


class Llama:
    """The run directory's `preset.json` gives its shape."""

    def __init__(self, out: Path, replica: int) -> None:
        preset = json.loads((out / "preset.json").read_text())
        self._batch_size, self._seq_len = preset["batch_size"], preset["seq_len"]
        self.tokens = self._batch_size * self._seq_len
        torch.manual_seed(0)
        self.model = LlamaForCausalLM(
            LlamaConfig(
                hidden_size=preset["width"],
                num_hidden_layers=preset["layers"],
                num_attention_heads=preset["heads"],
                num_key_value_heads=preset["kv_heads"],
                intermediate_size=preset["ffn"],
                vocab_size=preset["vocabulary"],
                use_cache=False,
            )
        )
        # A low rate stands in for warm-up.
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), preset["lr"] / 10, (0.9, 0.95), weight_decay=0.1, fused=True
        )
        text = bytearray("".join(topics.values()).encode())
        self._windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, self._seq_len + 1, 1)
        torch.manual_seed(replica)

    def backward(self, wrapped: torch.nn.Module) -> None:
        batch = self._windows[torch.randint(len(self._windows), (self._batch_size,))].long()
        logits = wrapped(input_ids=batch[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()

    def clip(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def state_dict(self) -> dict:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def report(out: Path, event: str, **fields: object) -> None:
    with (out / "events.jsonl").open("a") as events:
        events.write(json.dumps({"t": time.time(), "event": event, **fields}) + "\n")


def report_start(out: Path, replica: int) -> None:
    report(out, "proc_started", role="trainer", replica=replica, pid=os.getpid())
