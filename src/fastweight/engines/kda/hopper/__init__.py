"""The Hopper back end: two kernels in Gluon, in place of those that work on channels."""
