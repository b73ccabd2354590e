// Vector kernels include this header without using it. Matmul runs on cube cores, which we lack.
