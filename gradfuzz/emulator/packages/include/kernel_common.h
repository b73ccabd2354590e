// Kernels include this header of CANN's. All that we have of it is in kernel_operator.h.
