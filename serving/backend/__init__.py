"""The native request path: the executor, and the Triton backend `libtriton_hotrow.so` around it.

No Python runs here. `hotrow.serving.runtimes` prepares the programs that the executor runs.
"""
