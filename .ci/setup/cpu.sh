# The NEON kernels are cross-compiled and run under an emulator. clang checks the sources.
apt_install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user clang
