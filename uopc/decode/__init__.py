"""The parts of token-by-token decoding that `uopc.llm` and `uopc.onnx` share.

They are ordinary tensor code, but speed depends on their exact graphs: a KV cache must be written
in place, and the unpacking of weights must fuse into the matmul that reads them. After a change
here, compare the kernels of a prefill and of a decode step with `uopc.profile()`.
"""
