// Preloaded by a test. When a file named after this process appears in $TRAP_FOLDER, it runs a
// kernel that traps, which fails the process's CUDA context as a real fault would.
#include <unistd.h>

#include <cstdlib>
#include <string>
#include <thread>

namespace {

__global__ void trap() { __trap(); }

__attribute__((constructor)) void wait_for_the_file() {
  std::thread([] {
    const std::string path = std::getenv("TRAP_FOLDER") + ("/" + std::to_string(getpid()));
    while (access(path.c_str(), F_OK) != 0) usleep(20000);
    trap<<<1, 1>>>();
    cudaDeviceSynchronize();
  }).detach();
}

}  // namespace
