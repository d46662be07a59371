"""Builds the CPU kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("src/tensorlab/backends/cpu/csrc")

kernels = Extension(
    "tensorlab.backends.cpu._kernels",
    # Each isa_*.c includes the kernel families, and names its own instruction set.
    sources=sorted(
        p.as_posix() for g in ("module.c", "pool.c", "isa_*.c") for p in SOURCES.glob(g)
    ),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.[ch]")),
    extra_compile_args=[
        *("-std=gnu11", "-O3", "-g0", "-pthread", "-fvisibility=hidden"),
        *("-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
        "-fno-tree-slp-vectorize",  # it copies small structs in ways that stall
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    optional=True,  # with no compiler the install goes on, and `cpu` runs on plain NumPy
)

setup(ext_modules=[kernels])
