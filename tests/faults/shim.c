// A failing drive, for LD_PRELOAD. It touches only the files under one folder.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { kReads = 1, kWrites = 2, kSector = 4096 };

static char folder[4096];
static atomic_int kinds, code;
static atomic_long first, last, calls, faults;

// Calls of these kinds fail with `error`, from the `from`th until before the `to`th. With no
// error, they take turns to be interrupted and to be short.
void shim_arm(const char* under, int which, int error, long from, long to) {
  snprintf(folder, sizeof folder, "%s", under);
  code = error, first = from, last = to, calls = faults = 0;
  kinds = which;
}

void shim_disarm(void) { kinds = 0; }
long shim_calls(void) { return calls; }
long shim_faults(void) { return faults; }

static int is_watched(int fd) {
  char link[64], path[sizeof folder] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return readlink(link, path, sizeof path - 1) > 0 && !strncmp(path, folder, strlen(folder));
}

// Gives an errno, or else may shorten `length`.
static int fault(int kind, int fd, size_t* length) {
  if (!(kinds & kind) || !is_watched(fd)) return 0;
  const long call = calls++;
  if (call < first || call >= last) return 0;
  ++faults;
  if (code) return code;
  if (call % 3 == 0) return EINTR;
  if (*length > kSector) *length = (*length / 2 + kSector - 1) / kSector * kSector;
  return 0;
}

#define NEXT(name) \
  static __typeof__(name)* next; \
  if (!next) next = dlsym(RTLD_NEXT, #name)

// What a read did not fill is spoilt, so that using it shows.
static int spoil(int fd, void* memory, size_t* length) {
  const size_t asked = *length;
  const int error = fault(kReads, fd, length);
  if (error || *length < asked) memset(memory, 0x7f, asked);
  return error;
}

#define FAIL_IF(error) \
  do { \
    const int found = (error); \
    if (found) return errno = found, -1; \
  } while (0)

ssize_t pread(int fd, void* memory, size_t length, off_t offset) {
  NEXT(pread);
  FAIL_IF(spoil(fd, memory, &length));
  return next(fd, memory, length, offset);
}

ssize_t pwrite(int fd, const void* memory, size_t length, off_t offset) {
  NEXT(pwrite);
  FAIL_IF(fault(kWrites, fd, &length));
  return next(fd, memory, length, offset);
}

ssize_t write(int fd, const void* memory, size_t length) {
  NEXT(write);
  FAIL_IF(fault(kWrites, fd, &length));
  return next(fd, memory, length);
}

// Python's preadv and pwritev. Moving only the first part is a short transfer.
ssize_t preadv64v2(int fd, const struct iovec* parts, int count, off64_t offset, int flags) {
  return pread(fd, parts->iov_base, parts->iov_len, offset);
}

ssize_t pwritev64v2(int fd, const struct iovec* parts, int count, off64_t offset, int flags) {
  return pwrite(fd, parts->iov_base, parts->iov_len, offset);
}

int posix_fallocate64(int fd, off64_t offset, off64_t length) {
  NEXT(posix_fallocate64);
  size_t unused = 0;
  const int error = fault(kWrites, fd, &unused);
  return error ? error : next(fd, offset, length);
}

// The reads that go through Linux AIO fail as they end.
long syscall(long number, ...) {
  NEXT(syscall);
  long given[6];
  va_list list;
  va_start(list, number);
  for (int i = 0; i < 6; ++i) given[i] = va_arg(list, long);
  va_end(list);
  const long result = next(number, given[0], given[1], given[2], given[3], given[4], given[5]);
  for (long i = 0; number == SYS_io_getevents && i < result; ++i) {
    struct io_event* event = (struct io_event*)given[3] + i;
    const struct iocb* request = (const struct iocb*)event->obj;
    size_t length = request->aio_nbytes;
    const int error = fault(kReads, request->aio_fildes, &length);
    if (error) length = 0;
    memset((char*)request->aio_buf + length, 0x7f, request->aio_nbytes - length);
    if (error || (long)length < event->res) event->res = error ? -error : (long)length;
  }
  return result;
}
