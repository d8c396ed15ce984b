/* This fake CUDA driver implements the virtual memory calls on host memory, and refuses what cuda.h forbids. */
#define _GNU_SOURCE
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cuda.h"

#define PAGE (2 << 20)
#define MOST 4096
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define UNUSED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

typedef struct { CUdeviceptr address; size_t size; int handle; } Range;
static Range reservations[MOST], mappings[MOST];
static struct { int file; size_t size; int users; } handles[MOST];
size_t free_bytes = (size_t)1 << 40, reserved_ranges;

static Range *add(Range *ranges, Range range) {
  while (ranges->size) ranges++;
  *ranges = range;
  return ranges;
}

static Range *overlapping(Range *ranges, CUdeviceptr address, size_t size) {
  for (int i = 0; i < MOST; i++)
    if (ranges[i].size && ranges[i].address < address + size && address < ranges[i].address + ranges[i].size)
      return &ranges[i];
  return NULL;
}

static int is_exactly(Range *range, CUdeviceptr address, size_t size) {
  return range && range->address == address && range->size == size;
}

static int is_this_gpu(CUmemLocation location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == 0;
}

static int is_plain(const CUmemAllocationProp *given) {
  CUmemAllocationProp plain = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = given->location};
  return is_this_gpu(given->location) && !memcmp(given, &plain, sizeof plain);
}

static void drop(int handle) {
  if (--handles[handle].users) return;
  close(handles[handle].file);
  free_bytes += handles[handle].size;
}

CUresult cuGetErrorString(CUresult error, const char **words) {
  *words = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  REQUIRE(is_plain(properties) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  *granularity = PAGE;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
  REQUIRE(size % PAGE == 0 && !alignment && !wish && !flags);
  *address = ((CUdeviceptr)mmap(NULL, size + PAGE, PROT_NONE, UNUSED, -1, 0) + PAGE - 1) / PAGE * PAGE;
  add(reservations, (Range){*address, size, 0});
  reserved_ranges++;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  Range *reservation = overlapping(reservations, address, size);
  REQUIRE(is_exactly(reservation, address, size) && !overlapping(mappings, address, size));
  munmap((void *)address, size);
  reservation->size = 0;
  reserved_ranges--;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  REQUIRE(size && size % PAGE == 0 && is_plain(properties) && !flags);
  if (size > free_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  for (*handle = 1; handles[*handle].users; ++*handle) {}
  handles[*handle].file = memfd_create("gpu", 0);
  handles[*handle].size = size;
  handles[*handle].users = 1;
  free_bytes -= size;
  REQUIRE(!ftruncate(handles[*handle].file, size));
  REQUIRE(pwrite(handles[*handle].file, "old", 3, size / 2) == 3); /* new memory is not cleared */
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE(handle < MOST && handles[handle].users);
  drop(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  Range *reservation = overlapping(reservations, address, size);
  REQUIRE(reservation && reservation->address <= address);
  REQUIRE(address + size <= reservation->address + reservation->size && !overlapping(mappings, address, size));
  REQUIRE(address % PAGE == 0 && !offset && !flags && handles[handle].users && size == handles[handle].size);
  mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handles[handle].file, 0);
  add(mappings, (Range){address, size, handle});
  handles[handle].users++;
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
  REQUIRE(is_exactly(overlapping(mappings, address, size), address, size));
  REQUIRE(count == 1 && is_this_gpu(access->location) && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  mprotect((void *)address, size, PROT_READ | PROT_WRITE);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  Range *mapping = overlapping(mappings, address, size);
  REQUIRE(is_exactly(mapping, address, size));
  mmap((void *)address, size, PROT_NONE, UNUSED | MAP_FIXED, -1, 0);
  mapping->size = 0;
  drop(mapping->handle);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr address, unsigned char value, size_t size) {
  memset((void *)address, value, size);
  return CUDA_SUCCESS;
}
