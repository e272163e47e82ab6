"""Compiles a function of tensors to native code for the CPU. It knows nothing of reinforcement learning.

`recorder` notes the function's operations, `lowering` turns them into `kernels`, `fusion` merges those,
`loops` and `products` write them as LLVM IR, `machine` compiles that, and `program` runs the result.
"""
