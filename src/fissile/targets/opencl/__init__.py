"""Generated OpenCL C, through pyopencl. Only `driver` imports that."""
