#include "transfer.h"

#include <unistd.h>

#include <cerrno>

#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

namespace offload {

static int move_fully(const Read& read) {
  for (int64_t done = 0; done < read.required;) {
    char* memory = read.target + done;
    const int64_t length = read.length - done, offset = read.offset + done;
    const ssize_t count = read.is_write ? pwrite(read.fd, memory, length, offset)
                                        : pread(read.fd, memory, length, offset);
    if (count > 0) done += count;
    else if (count == 0) return kEndOfFile;
    else if (errno != EINTR) return errno;
  }
  return 0;
}

int Transfers::run(const std::vector<Read>& reads) {
  int64_t counts[kMostTogether] = {};
  if (reads.size() > 1) read_together(reads, counts);
  for (size_t i = 0; i < reads.size(); ++i)
    if (counts[i] < reads[i].required)
      if (const int status = move_fully(reads[i])) return status;
  return 0;
}

#ifdef __linux__

Transfers::~Transfers() {
  if (context_) syscall(SYS_io_destroy, context_);
}

void Transfers::read_together(const std::vector<Read>& reads, int64_t* counts) {
  is_refused_ = !context_ && syscall(SYS_io_setup, long(kMostTogether), &context_);
  if (is_refused_) return;
  iocb requests[kMostTogether] = {}, *listed[kMostTogether];
  for (size_t i = 0; i < reads.size(); ++i) {
    iocb& request = *(listed[i] = requests + i);
    request.aio_data = i;
    request.aio_lio_opcode = IOCB_CMD_PREAD;
    request.aio_fildes = reads[i].fd;
    request.aio_buf = reinterpret_cast<uintptr_t>(reads[i].target);
    request.aio_nbytes = reads[i].length;
    request.aio_offset = reads[i].offset;
  }
  io_event events[kMostTogether];
  for (long open = syscall(SYS_io_submit, context_, long(reads.size()), listed); open > 0;) {
    const long ended = syscall(SYS_io_getevents, context_, open, open, events, nullptr);
    if (ended < 0 && errno != EINTR) {
      syscall(SYS_io_destroy, context_); // waits for what is in flight
      context_ = 0, is_refused_ = true;
      return;
    }
    for (long i = 0; i < ended; ++i, --open) counts[events[i].data] = events[i].res;
  }
}

#else

Transfers::~Transfers() = default;
void Transfers::read_together(const std::vector<Read>&, int64_t*) { is_refused_ = true; }

#endif

} // namespace offload
