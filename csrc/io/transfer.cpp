#include "transfer.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>

#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#endif

namespace offload {

int move_fully(const Read& read) {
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

#ifdef __linux__

namespace {

// Destroying a context takes tens of milliseconds, so those that are no longer used are kept.
class SpareContexts {
public:
  // Returns 0 if there is none and the system refuses another.
  aio_context_t take() {
    std::lock_guard lock(mutex_);
    if (process_ != getpid()) spare_.clear(); // They are a parent's.
    process_ = getpid();
    aio_context_t context = 0;
    if (spare_.empty()) syscall(SYS_io_setup, long(AsyncReads::kTags), &context);
    else context = spare_.back(), spare_.pop_back();
    return context;
  }

  void give_back(aio_context_t context) {
    std::lock_guard lock(mutex_);
    spare_.push_back(context);
  }

private:
  std::mutex mutex_;
  std::vector<aio_context_t> spare_;
  pid_t process_ = 0;
};

SpareContexts& spare_contexts() {
  static SpareContexts& spare = *new SpareContexts; // A queue may outlive the static objects.
  return spare;
}

} // namespace

struct AsyncReads::State {
  aio_context_t context;
  int event; // counts the reads that end
  iocb requests[kTags];
};

std::unique_ptr<AsyncReads> AsyncReads::open() {
  const int event = eventfd(0, EFD_CLOEXEC);
  if (event < 0) return nullptr;
  if (const aio_context_t context = spare_contexts().take()) {
    std::unique_ptr<State> state(new State{context, event, {}});
    return std::unique_ptr<AsyncReads>(new AsyncReads(std::move(state)));
  }
  close(event);
  return nullptr;
}

AsyncReads::~AsyncReads() {
  spare_contexts().give_back(state_->context);
  close(state_->event);
}

bool AsyncReads::suits(int fd) { return fcntl(fd, F_GETFL) & O_DIRECT; }

void AsyncReads::prepare(int tag, const Read& read) {
  iocb& request = state_->requests[tag] = {};
  request.aio_data = tag;
  request.aio_lio_opcode = IOCB_CMD_PREAD;
  request.aio_rw_flags = RWF_NOWAIT; // A file system that would block the caller refuses.
  request.aio_fildes = read.fd;
  request.aio_buf = reinterpret_cast<uintptr_t>(read.target);
  request.aio_nbytes = read.length;
  request.aio_offset = read.offset;
  request.aio_flags = IOCB_FLAG_RESFD;
  request.aio_resfd = state_->event;
}

size_t AsyncReads::start(const std::vector<int>& tags) {
  iocb* listed[kTags];
  for (size_t i = 0; i < tags.size(); ++i) listed[i] = state_->requests + tags[i];
  const long started = syscall(SYS_io_submit, state_->context, long(tags.size()), listed);
  return started < 0 ? 0 : started;
}

std::vector<std::pair<int, int64_t>> AsyncReads::take_ended() {
  io_event events[kTags];
  timespec no_wait = {};
  const long count = syscall(SYS_io_getevents, state_->context, 0L, long(kTags), events, &no_wait);
  std::vector<std::pair<int, int64_t>> ended;
  for (long i = 0; i < count; ++i) ended.emplace_back(events[i].data, events[i].res);
  return ended;
}

void AsyncReads::await_any() {
  eventfd_t count;
  eventfd_read(state_->event, &count);
}

void AsyncReads::wake() { eventfd_write(state_->event, 1); }

#else

struct AsyncReads::State {};
std::unique_ptr<AsyncReads> AsyncReads::open() { return nullptr; }
AsyncReads::~AsyncReads() = default;
bool AsyncReads::suits(int) { return false; }
void AsyncReads::prepare(int, const Read&) {}
size_t AsyncReads::start(const std::vector<int>&) { return 0; }
std::vector<std::pair<int, int64_t>> AsyncReads::take_ended() { return {}; }
void AsyncReads::await_any() {}
void AsyncReads::wake() {}

#endif

AsyncReads::AsyncReads(std::unique_ptr<State> state) : state_(std::move(state)) {}

} // namespace offload
