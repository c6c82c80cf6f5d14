"""The Hopper back end: warp-specialised Gluon kernels for 16-bit heads of 128 by 128."""
