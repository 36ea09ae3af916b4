"""An older name of Monarch's, which torchft's example uses."""

from danaus.spmd import setup_torch_elastic_env_async as setup_env_for_distributed

__all__ = ["setup_env_for_distributed"]
