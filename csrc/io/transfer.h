// Moving bytes between files and memory, on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>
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
constexpr std::size_t kMostTogether = 64;

// Small reads cost more in waking a thread for each than in their bytes. So they go to the kernel
// in one call where it allows that, and otherwise one after another.
class Transfers {
public:
  Transfers() = default;
  Transfers(const Transfers&) = delete;
  ~Transfers();

  bool can_join() const { return !is_refused_; }
  // Returns 0, an errno or kEndOfFile.
  int run(const std::vector<Read>& reads);

private:
  // Records how many bytes of each transfer were read.
  void read_together(const std::vector<Read>& reads, int64_t* counts);

  unsigned long context_ = 0;
  bool is_refused_ = false;
};

} // namespace offload
