import os

# As in tests/python: OpenMP's threads spin, which is very slow where the cores are shared.
os.environ["OMP_NUM_THREADS"] = "1"
