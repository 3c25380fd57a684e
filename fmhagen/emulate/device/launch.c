// Linked into a kernel's library with --wrap. The kernel's own host code and the CUDA runtime still do the launch;
// this gives them the retargeted image, the emulator's extra threads and its workspace.
// emulator.py defines IMAGE_FILE, KERNEL_NAME, KERNEL_PARAMETERS and EXTRA_THREADS.
#include <stddef.h>
#include <string.h>

__asm__(".pushsection .rodata\n.balign 64\nretargeted_image: .incbin \"" IMAGE_FILE "\"\n.popsection");
extern const char retargeted_image[] __attribute__((visibility("hidden")));

// cudaLaunchConfig_t, declared here so that no CUDA header is needed.
struct launch_config {
  unsigned grid[3], block[3];
  size_t smem_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

static void *workspace, *emulated_kernel;

void fmhagen_emulator_attach(void *device_pointer) { workspace = device_pointer; }

int __real_cudaLibraryLoadData(void *, const void *, void *, void *, unsigned, void *, void *, unsigned);
int __real_cudaLibraryGetKernel(void **, void *, const char *);
int __real_cudaLaunchKernelExC(const struct launch_config *, const void *, void **);

int __wrap_cudaLibraryLoadData(void *library, const void *blackwell_image, void *jit_options, void *jit_values,
                               unsigned jit_count, void *options, void *values, unsigned count) {
  (void)blackwell_image;
  return __real_cudaLibraryLoadData(library, retargeted_image, jit_options, jit_values, jit_count, options, values, count);
}

int __wrap_cudaLibraryGetKernel(void **kernel, void *library, const char *name) {
  int status = __real_cudaLibraryGetKernel(kernel, library, name);
  if (status == 0 && strcmp(name, KERNEL_NAME) == 0) emulated_kernel = *kernel;
  return status;
}

int __wrap_cudaLaunchKernelExC(const struct launch_config *config, const void *kernel, void **arguments) {
  enum { INVALID_VALUE = 1 };
  if (kernel != emulated_kernel) return __real_cudaLaunchKernelExC(config, kernel, arguments);
  if (!workspace) return INVALID_VALUE;  // called from outside Emulator.launch
  struct launch_config wider = *config;
  wider.block[0] += EXTRA_THREADS;
  void *longer[KERNEL_PARAMETERS + 1];
  memcpy(longer, arguments, KERNEL_PARAMETERS * sizeof(void *));
  longer[KERNEL_PARAMETERS] = &workspace;
  return __real_cudaLaunchKernelExC(&wider, kernel, longer);
}
