"""Data-parallel training on MPI: `mpiexec -n 2 python train.py`."""

from tensorlab.distributed.group import Group, init

__all__ = ["Group", "init"]
