"""What `danaus doctor` looks at. Each module has `examine`, which yields findings."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "absent", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    """`absent` is no fault: Danaus does without."""
    detail: str
    advice: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
