"""One backend for every GPU: it plans launches and writes kernels, and a `Driver` runs them."""
