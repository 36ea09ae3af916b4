"""Found by a child process through PYTHONPATH, where `danaus.compat.install` puts this folder."""

from danaus.compat._aliases import alias

alias(__name__)
