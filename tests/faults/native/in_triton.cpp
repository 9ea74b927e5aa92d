// Preloaded into Triton beside the sanitised gate.
#include <cstdio>
#include <cstdlib>

// Keeps the sanitizer out of the shells and stubs that Triton starts.
__attribute__((constructor)) static void forget_preloads() { unsetenv("LD_PRELOAD"); }

// Waits for every stream's lock, as the glibc of Triton's images does at exit and older ones do
// not.
__attribute__((destructor)) static void flush_all() { std::fflush(nullptr); }
