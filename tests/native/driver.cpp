// The core without Python, so that an emulator can run it. It maps a file that emulated.py maps
// too, and takes calls on that memory from standard input. A list is its length and then its items.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <iostream>
#include <map>
#include <string>

#include "io/read_queue.h"
#include "kernels/adamw.h"
#include "kernels/codebooks.h"
#include "kernels/isa.h"
#include "kernels/neurons.h"
#include "kernels/recurrent.h"
#include "steps/program.h"

using namespace offload;

namespace {

constexpr int kThreads = 2;
const Kernels& kernels = supported_kernels().back();
char* memory;
Index callers_address; // of that memory

std::string word() {
  std::string text;
  std::cin >> text;
  return text;
}

Index whole() { return std::stoll(word()); }
bool flag() { return whole(); }
float real() { return std::stod(word()); }

template <class T = char> T* address() {
  const Index callers = whole();
  return callers ? reinterpret_cast<T*>(memory + (callers - callers_address)) : nullptr;
}

template <class Item> std::vector<Item> list(Item (*item)()) {
  std::vector<Item> items;
  for (Index count = whole(); count > 0; --count) items.push_back(item());
  return items;
}

Format format() {
  const std::string name = word();
  const char* plain[] = {"F32", "BF16", "F16"};
  for (int place = 0; place < kFormatCount; ++place)
    if (name == (place < kPlainFormats ? plain[place] : kernels.formats[place].name))
      return Format(place);
  throw std::invalid_argument(name);
}

// Braces, unlike parentheses, read their items from left to right.
Block block() { return {address(), whole(), whole()}; }
View view() { return {address(), Type(whole()), list(whole), list(whole)}; }
Expert expert() { return {whole(), list(block), list(block), address(), address()}; }
Gate gate() {
  return {flag(), flag(), int(whole()), real(), real(), real(), real(), real(), real()};
}

void codebook() {
  const std::string name = word();
  const int8_t* values = address<int8_t>();
  fill_codebook(name, values, whole());
}

void widen() {
  const FormatKernels& from = kernels_of(kernels, format());
  const Block source = block();
  from.widen(source.data, address<float>(), source.rows);
}

void multiply() {
  const Operands operands{address(), address(), address(), whole(), whole(), whole(),
                          format(),  format(),  format(),  flag(),  nullptr, flag()};
  Matmul(kernels, kThreads, operands).multiply(list(block));
}

void attention() {
  attend(kernels, kThreads,
         {view(), view(), view(), view(), {}, view(), view(), flag(), flag(), real(), real()});
}

void attention_backward() {
  Attention job{view(), view(), view(), view(), {}, view(), {}, false, flag(), real(), 0};
  job.statistics = view();
  attend(kernels, kThreads, job);
  attend_backward(kernels, kThreads, job, {view(), view(), view(), view()});
}

void recurrent() {
  run_recurrent(kernels, kThreads, {Recurrent(whole()), list(view), view(), view(), list(real)});
}

void experts() {
  const ExpertShape shape{whole(), whole(), format(), format(), Format::f32,
                          false,   false,   gate(),   false};
  const Routing routing{address(),          Format::f32,      whole(),          whole(),
                        address<int64_t>(), address<float>(), address<double>()};
  const std::vector<Expert> all = list(expert);
  std::vector<const Expert*> pointers;
  for (const Expert& each : all) pointers.push_back(&each);
  run_experts(kernels, kThreads, shape, routing, pointers);
}

void neurons() {
  NeuronCounts counts = {};
  Neurons neurons{whole(), whole(), gate(), {}, address<float>(), address<float>(), false, &counts};
  for (NeuronMatrix& matrix : neurons.matrices) matrix = {format(), flag(), nullptr};
  const char* x = address();
  char* out = address();
  SparseBlock sparse(kernels, kThreads, neurons, x, out, Format::f32);
  for (const Neurons::Part part : {Neurons::kGate, Neurons::kUp, Neurons::kDown})
    sparse.multiply(part, list(block));
  sparse.finish();
}

void run_program(Made step) {
  Program program(kernels, 1);
  program.set(0, std::move(step));
  program.run(0, kThreads);
}

void map() {
  const Function function = Function(whole());
  run_program(map_step(function, list(view), nullptr));
}

void along() {
  const Along kind = Along(whole());
  run_program(along_step(kind, list(view)));
}

void update() {
  const AdamStep step{real(), real(), real(), real(), real(), real(), real(), real()};
  const std::vector<float*> tensors = list(address<float>);
  adamw(kThreads, step, tensors[0], tensors[1], tensors[2], tensors[3], whole());
}

int descriptor;

// From the file that is mapped: a block's rows are its bytes, and the first one is its offset.
void read_blocks() {
  std::vector<Read> reads;
  for (const Block& each : list(block))
    reads.push_back(
        {descriptor, each.first_row, each.rows, each.rows, const_cast<char*>(each.data), false});
  ReadQueue queue(kThreads, 4096, 8192);
  if (queue.wait(queue.submit(reads, 1), 60) != 0) throw std::runtime_error("a read failed");
}

} // namespace

int main(int, char** arguments) {
  const std::map<std::string, void (*)()> calls = {
      {"codebook", codebook},   {"widen", widen},
      {"multiply", multiply},   {"attention", attention},
      {"recurrent", recurrent}, {"experts", experts},
      {"neurons", neurons},     {"map", map},
      {"along", along},         {"update", update},
      {"read", read_blocks},    {"attention_backward", attention_backward}};
  descriptor = open(arguments[1], O_RDWR);
  memory = static_cast<char*>(mmap(nullptr, lseek(descriptor, 0, SEEK_END), PROT_READ | PROT_WRITE,
                                   MAP_SHARED, descriptor, 0));
  callers_address = std::stoll(arguments[2]);
  for (std::string name; std::cin >> name; std::cout << kernels.name << std::endl) calls.at(name)();
}
