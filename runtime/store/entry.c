// The function through which the runtime calls a kernel: launch(layouts, tensors..., scalars...).
// The scalars are scale and sm_count, then deterministic for most backward modules, or num_splits for a planned one.
//
// It passes each tensor on with the shape and strides that `layouts` gives it. Making such a view in torch takes a
// quarter as long as a launch, and a call may need five. The caller answers for each view lying within its tensor.
// None stands for fp32 at a null address: scratch of which the kernel will read only the shape, or a d_lse of zeros.

#include <tvm/ffi/c_api.h>

typedef struct {
  int64_t ndim, shape[4], strides[4];
} Layout;  // layout.py packs these

int __tvm_ffi_kernel(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result);

static void *contents(const TVMFFIAny *object) { return object->v_obj + 1; }

static int refuse(const char *message) {
  TVMFFIErrorSetRaisedFromCStr("TypeError", message);
  return -1;
}

int __tvm_ffi_launch(void *self, const TVMFFIAny *arguments, int32_t count, TVMFFIAny *result) {
  if (count < 4 || arguments[0].type_index != kTVMFFIBytes) return refuse("launch takes its layouts first, as bytes");
  const TVMFFIByteArray *table = contents(&arguments[0]);
  const int tensors = table->size / sizeof(Layout), scalars = count - 1 - tensors;
  if (table->size % sizeof(Layout) || tensors < 1 || scalars < 2 || arguments[1 + tensors].type_index != kTVMFFIFloat)
    return refuse("launch takes one layout for each tensor");

  Layout layouts[tensors];
  DLTensor views[tensors];
  TVMFFIAny passed[count - 1];
  __builtin_memcpy(layouts, table->data, sizeof layouts);
  __builtin_memcpy(passed, arguments + 1, sizeof passed);
  for (int i = 0; i < tensors; i++) {
    const int32_t kind = passed[i].type_index;
    if (kind == kTVMFFITensor || kind == kTVMFFIDLTensorPtr) {
      views[i] = *(const DLTensor *)(kind == kTVMFFITensor ? contents(&passed[i]) : passed[i].v_ptr);
    } else if (kind == kTVMFFINone && i > 0) {
      views[i] = (DLTensor){.data = NULL, .device = views[0].device, .dtype = {kDLFloat, 32, 1}};
    } else {
      return refuse("launch takes a tensor for each layout");
    }
    views[i].ndim = layouts[i].ndim;
    views[i].shape = layouts[i].shape;
    views[i].strides = layouts[i].strides;
    passed[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &views[i]};
  }
  return __tvm_ffi_kernel(self, passed, count - 1, result);
}
