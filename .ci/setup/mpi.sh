# Real MPI for the data-parallel tests. The mpich wheel brings mpiexec.
pip install -q mpi4py mpich
