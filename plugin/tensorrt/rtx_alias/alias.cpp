// TensorRT-RTX's ONNX parser opens "libtensorrt_rtx.so" when it meets a plugin node. The wheel has
// only "libtensorrt_rtx.so.1", and the parser then aborts the process.
//
// This library supplies the missing name, and so needs no code. The dynamic loader matches a name
// against the SONAMEs of loaded libraries before it searches the disk, and CMakeLists.txt gives
// this one that SONAME and makes it a filter that forwards every symbol to the real library.
