// Moving bytes between files and memory: on the calling thread, or by the kernel alone.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace offload {

struct Read {
  int fd;
  int64_t offset;
  int64_t length;
  int64_t required; // an aligned read may pass the end of the file; this much of it may not
  char* target;
  bool is_write; // then the bytes go from `target` to the file
};

constexpr int kEndOfFile = -1;

// Returns 0, an errno or kEndOfFile.
int move_fully(const Read& read);

// Direct reads through Linux AIO. The thread that asks for one starts it and goes on, so a read
// never waits for a thread of its own to be given a core.
class AsyncReads {
public:
  static constexpr int kTags = 256; // the most reads in flight

  // Returns null where the system has no AIO, or refuses it.
  static std::unique_ptr<AsyncReads> open();
  // No read may be in flight.
  ~AsyncReads();

  // Whether reads of this file go past the page cache. Any other would be copied by the caller.
  static bool suits(int fd);
  // Describes a read under a tag that is not in use. One thread at a time may do so.
  void prepare(int tag, const Read& read);
  // Starts prepared reads. Returns how many of the first have started.
  size_t start(const std::vector<int>& tags);
  // Returns the reads that have ended: each one's tag, and its bytes or a negated errno.
  std::vector<std::pair<int, int64_t>> take_ended();
  // Blocks until a read has ended since the last call, or until `wake`.
  void await_any();
  void wake();

private:
  struct State;
  explicit AsyncReads(std::unique_ptr<State> state);

  const std::unique_ptr<State> state_;
};

} // namespace offload
