import os

# OpenMP starts a thread for each core that it sees, and they spin while they wait for each other.
# That is very slow where the cores are shared. This comes before any import of torch or NumPy.
os.environ["OMP_NUM_THREADS"] = "1"
