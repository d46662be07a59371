# PoCL runs the OpenCL kernels on the CPU, and Oclgrind checks them for races and stray accesses.
apt_install pocl-opencl-icd oclgrind
pip install -q "pyopencl>=2025.1"
export TENSORLAB_TEST_BACKENDS="$TENSORLAB_TEST_BACKENDS,opencl"
export TENSORLAB_CACHE_DIR="$CI_DIR/tensorlab-cache" POCL_CACHE_DIR="$CI_DIR/pocl-cache"
# Otherwise PoCL compiles each kernel a second time, for the size of its first launch.
export POCL_WORK_GROUP_SPECIALIZATION=0
