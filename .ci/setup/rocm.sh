# CuPy's ROCm build, which the tests run on imitated libraries, and AMD's compiler hiprtc.
apt_install g++ binutils
export TENSORLAB_TEST_CUPY_ROCM="$CI_DIR/cupy-rocm" TENSORLAB_TEST_HIP="$CI_DIR/hip"
pip install -q --no-compile --no-deps --target "$TENSORLAB_TEST_CUPY_ROCM" "cupy-rocm-7-0==14.2.*"
micromamba create -q -y -p "$TENSORLAB_TEST_HIP" -c conda-forge "hip-runtime-amd=6.3" >/dev/null
