"""For a launch's template to import."""

from danaus.launch import preloads

preloads.load()
