"""What a command needs beyond the plain package."""

from importlib.util import find_spec

from danaus.errors import UsageError

_MODULES = {
    "dashboard": ("aiohttp", "prometheus_client"),
    "parquet": ("pyarrow",),
    "tensorboard": ("tensorboard",),
    "train": ("numpy", "safetensors", "tokenizers", "torch", "transformers"),
}


def require(extra: str, purpose: str) -> None:
    """Raises UsageError, with the command that mends it, if the extra is not installed."""
    for module in _MODULES[extra]:
        if find_spec(module) is None:
            raise UsageError(f"{purpose} needs {module}: pip install 'danaus[{extra}]'")
