"""Runs the Ascend C kernels of an installed custom-op package on the CPU, with their real tiling.

Nothing is looked for in advance. A package finds the shim under the name of libnnopbase.so, and
its first call tells where it is installed. docs/ascend-c.md follows a call from there.
"""
