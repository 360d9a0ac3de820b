"""Host memory, LLVM, and the thread pool that launches kernels."""
