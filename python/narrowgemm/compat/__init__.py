"""Other libraries' names and signatures, on narrowgemm's kernels. See docs/compat.md."""
