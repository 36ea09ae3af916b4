"""The flags of a run, with every default filled in."""

import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from danaus import _durations
from danaus._collective import MAX_MEMBERS
from danaus.errors import UsageError
from danaus.replicas import faults
from danaus.replicas.where import Where, flag
from danaus.train.presets import PRESETS, Preset

SYNCS = ("ddp", "diloco", "localsgd")

_RANGES = {
    "replicas": (1, MAX_MEMBERS),
    "procs": (1, 1024),
    "steps": (1, 10**12),
    "batch_size": (1, 2**20),
    "seq_len": (1, 2**20),
    "seed": (0, 2**63 - 1),
    "sync_every": (1, 4096),
    "fragments": (1, 4096),
    "fragment_delay": (0, 4096),
    "microbatches": (1, 4096),
    "max_faults": (0, 10**12),
    "accumulate": (1, 4096),
    "eval_every": (1, 10**12),
    "checkpoint_every": (1, 10**12),
}


def seconds(field: str, text: str) -> float:
    """Reads a flag's duration: a number of seconds, or numbers with units."""
    written = re.sub(r"(?<![0-9])\.", "0.", text.strip().lower()) if len(text) < 100 else ""
    try:
        return _durations.parse(re.sub(r"^([0-9.]+?)\.?$", r"\1s", written)) / _durations.SECOND
    except (ValueError, OverflowError):
        examples = "such as 500ms, 2s, 3m or 1h30m"
        raise UsageError(f"{flag(field)} must be a time {examples}, not {text[:100]!r}") from None


@dataclass(frozen=True)
class Settings(Where):
    """Fields are named after their flags. Durations are in seconds, and paths are absolute."""

    out: Path
    batch_size: int
    seq_len: int
    lr: float
    replicas: int = 4
    procs: int = 1
    steps: int = 300
    model: str = "tiny"
    data: tuple[str, ...] = ()
    text_field: str = "text"
    seed: int = 0
    sync: str = "ddp"
    sync_every: int = 20
    fragments: int = 1
    fragment_delay: int = 0
    quantize: bool = False
    exact: bool = False
    microbatches: int = 16
    fault: tuple[str, ...] = ()
    fault_every: float = 10.0
    max_faults: int | None = None
    hang_timeout: float | None = None
    join_timeout: float = 60.0
    checkpoint_every: int | None = None
    resume: bool = False
    accumulate: int = 1
    clip: float = 1.0
    eval_every: int | None = None
    pretrained: Preset | None = None
    """No flag: the shape of a model that is not built in."""

    @classmethod
    def of(cls, out: Path, **flags: Any) -> "Settings":
        """Fills in the defaults that depend on the model."""
        model = flags.get("model", cls.model)
        preset = PRESETS.get(model) or _describe(model, out)
        ranks = max(flags.get("procs", 1) * flags.get("hosts_per_replica", 1), 1)
        batch_size = math.ceil(preset.batch_size / ranks) * ranks
        defaults: dict[str, Any] = {
            "batch_size": batch_size,
            "seq_len": preset.seq_len,
            "lr": preset.lr,
            "pretrained": preset if preset.copy else None,
        }
        settings = cls(out=out.absolute(), **(defaults | flags))
        return settings.with_agents_for(settings.fault)

    @property
    def ranks(self) -> int:
        return self.procs * self.hosts_per_replica

    @property
    def preset(self) -> Preset:
        return self.pretrained or PRESETS[self.model]

    @property
    def microbatch_tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def steps_per_commit(self) -> int:
        return 1 if self.sync == "ddp" else self.sync_every // self.fragments

    @property
    def tokens_path(self) -> Path:
        return self.out / "data" / "tokens.bin"

    @property
    def model_path(self) -> Path:
        return self.out / "model"

    def flags(self) -> dict[str, Any]:
        """The fields, as JSON holds them."""
        flags = dataclasses.asdict(self) | {"out": str(self.out)}
        del flags["pretrained"]
        return flags

    def check(self) -> None:
        """Raises UsageError if a flag is out of range, or at odds with another."""
        for field, (least, most) in _RANGES.items():
            value = getattr(self, field)
            if value is not None and not least <= value <= most:
                raise UsageError(f"{flag(field)} must be from {least} to {most:,}, not {value}")
        for field in ("lr", "fault_every", "hang_timeout", "join_timeout"):
            value = getattr(self, field)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"{flag(field)} must be above zero and finite, not {value}")
        if not 0 <= self.clip < math.inf:
            raise UsageError(f"--clip must be finite, and 0 or above, not {self.clip}")
        if self.seq_len > (longest := self.preset.longest or self.seq_len):
            raise UsageError(f"--seq-len {self.seq_len} is more than {self.model}'s {longest}")
        self.check_hosts(self.replicas, self.fault)
        if self.batch_size % self.ranks:
            hosts = f" on each of {self.hosts_per_replica} hosts" * (self.hosts_per_replica > 1)
            raise UsageError(
                f"--procs {self.procs}{hosts} cannot share --batch-size {self.batch_size} evenly"
            )
        self._check_sync()
        self._check_faults()

    def _check_sync(self) -> None:
        if self.sync not in SYNCS:
            raise UsageError(f"--sync must be one of {', '.join(SYNCS)}, not {self.sync!r}")
        if self.exact and self.sync != "ddp":
            raise UsageError(f"--exact needs --sync ddp, not {self.sync}")
        for field in ("fragments", "fragment_delay", "quantize"):
            if self.sync != "diloco" and getattr(self, field) != getattr(Settings, field):
                raise UsageError(f"{flag(field)} needs --sync diloco, not {self.sync}")
        if self.sync == "ddp" and self.sync_every != Settings.sync_every:
            raise UsageError("--sync-every needs --sync diloco or localsgd, not ddp")
        if not self.exact and self.microbatches != Settings.microbatches:
            raise UsageError("--microbatches needs --exact")
        if self.exact and self.accumulate > 1:
            raise UsageError("--exact takes --microbatches in place of --accumulate")
        if self.fragments > self.preset.layers:
            raise UsageError(
                f"--fragments {self.fragments} is more than the {self.preset.layers} layers "
                f"of {self.model}"
            )
        if self.sync_every % self.fragments:
            raise UsageError(
                f"--fragments {self.fragments} must divide --sync-every {self.sync_every}"
            )
        if self.fragment_delay >= self.sync_every // self.fragments:
            raise UsageError(
                f"--fragment-delay {self.fragment_delay} must be less than the "
                f"{self.sync_every // self.fragments} steps between two syncs"
            )

    def _check_faults(self) -> None:
        for kind in self.fault:
            if kind not in faults.KINDS:
                raise UsageError(f"--fault has no kind {kind!r}; it has {', '.join(faults.KINDS)}")
        if not self.fault and self.fault_every != Settings.fault_every:
            raise UsageError("--fault-every needs --fault, the kinds of fault to inject")
        if self.replicas == 1 and set(self.fault) - {"lighthouse"}:
            raise UsageError(
                "--fault needs --replicas 2 or more: it never takes the last holder of the state"
            )


def _describe(model: str, out: Path) -> Preset:
    if "/" not in model:
        raise UsageError(
            f"--model must be one of {', '.join(PRESETS)}, a folder, or a Hugging Face name such "
            f"as openai-community/gpt2, not {model!r}"
        )
    from danaus.train import pretrained

    return pretrained.describe(model, out.absolute() / "data" / "pretrained")
