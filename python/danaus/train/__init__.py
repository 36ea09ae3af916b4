"""`danaus train`. Only the modules that run inside a trainer import torch."""
