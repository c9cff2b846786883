// Runs a grid one cluster at a time, each CUDA thread on a fiber.
//
// A random warp runs for as long as it can, which takes it as far ahead of the others as its barriers
// allow. Asynchronous work ends only when no thread can run, and then only work that one is waiting for.
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <numeric>
#include <string>

#include "machine.h"

namespace emu {
namespace {

constexpr int MAX_CLUSTER = 8;
alignas(1024) u8 shared_arena[MAX_CLUSTER][SHARED_LIMIT];
std::vector<Thread*> fibers;  // kept from launch to launch
jmp_buf host;
std::string report;
u64 random_state;
Warp* running;

// The braces mark an address in the kernel's library, which Python turns into a line of source.
std::string location(const Thread& t) {
  char text[32];
  snprintf(text, sizeof text, "{%tx}", static_cast<const u8*>(t.pc) - 1 - launch->image_begin);
  return t.pc ? text : "";
}

std::string name(const Block& b) {
  return "block (" + std::to_string(b.index.x) + ", " + std::to_string(b.index.y) + ")";
}

std::string describe_wait(const Thread& t) {
  std::string text = t.waits_at;
  if (t.barrier) {
    int offset = static_cast<const u8*>(t.barrier) - t.block->shared;
    const MBarrier& b = t.block->mbarriers[offset];
    text += " at offset " + std::to_string(offset) + " (phase " + std::to_string(b.phase) + " lacks " +
            std::to_string(b.missing) + " arrivals and " + std::to_string(b.bytes) + " bytes)";
  }
  return text + location(t);
}

[[noreturn]] void report_deadlock() {
  report = "deadlock";
  for (Block& block : cluster.blocks)
    for (Warp& warp : block.warps) {
      std::map<std::string, int> lanes;
      for (Thread* t : warp.lanes)
        if (!t->exited) ++lanes[describe_wait(*t)];
      for (auto& [where, count] : lanes)
        report += "\n" + name(block) + " warp " + std::to_string(&warp - block.warps.data()) + ": " +
                  std::to_string(count) + " lanes wait at " + where;
    }
  _longjmp(host, 1);
}

void finish_awaited_work() {
  std::vector<Effect> choices;
  for (Block& block : cluster.blocks) {
    for (auto& entry : block.mbarriers) {
      MBarrier& b = entry.second;
      if (!b.sleepers.empty() && b.transfers.size() + b.remote_arrivals.size())
        choices.push_back([&b] { deliver(b); });
    }
    for (int w = 0; w < int(block.warps.size()); ++w)
      if (!block.warps[w].wgmma_sleepers.empty()) choices.push_back([&block, w] { finish_wgmmas(block, w / 4); });
  }
  if (choices.empty()) report_deadlock();
  choices[random_below(choices.size())]();
}

[[noreturn]] void run_next() {
  while (!running || !running->ready) {
    if (!cluster.live) _longjmp(host, 1);
    running = nullptr;
    int seen = 0;
    for (Block& block : cluster.blocks)
      for (Warp& warp : block.warps)
        if (warp.ready && random_below(++seen) == 0) running = &warp;
    if (!running) finish_awaited_work();
  }
  u32 first = random_below(32), later = running->ready >> first << first;
  int lane = __builtin_ctz(later ? later : running->ready);
  running->ready ^= 1u << lane;
  self = running->lanes[lane];
  _longjmp(self->resume, 1);
}

void suspend() {
  if (!_setjmp(self->resume)) run_next();
}

void exit_thread() {
  self->pc = nullptr;
  if (!self->stores.empty()) fault("exits while its store_box may still read shared memory");
  if (!self->warp->wgmmas.empty() && self->warp->live == 1) fault("exits with a wgmma in flight");
  self->exited = true;
  --self->warp->live, --self->block->live, --cluster.live;
  leave_barriers();
  if (self->block->live) return;
  if (!self->block->has_inputs) fault("the block ends without having called wait_for_inputs");
  for (auto& [offset, b] : self->block->mbarriers)
    if (b.transfers.size() + b.remote_arrivals.size())
      fault("the block exits while a copy or a peer still signals its mbarrier at offset %d", offset);
}

// makecontext costs system calls, so it only gives a fiber its stack; _longjmp does all the switching.
void fiber_main() {
  if (!_setjmp(self->start)) _longjmp(host, 1);
  launch->kernel(launch->params);
  exit_thread();
  run_next();
}

void add_fiber() {
  fibers.push_back(self = new Thread());
  self->stack = static_cast<u8*>(mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = self->stack;
  context.uc_stack.ss_size = STACK_BYTES - fibers.size() % 61 * 192;  // staggered across the cache's sets
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(host)) setcontext(&context);
}

void start_block(Block& block, int rank, Index index) {
  block.index = index, block.rank = rank, block.live = launch->threads;
  block.shared = shared_arena[rank];
  for (int i = 0; i < launch->shared_bytes; i += 8) {
    u64 garbage = random_bits() | 0x7F7F;  // at least one NaN in each word, read as e4m3 or f16
    memcpy(block.shared + i, &garbage, 8);
  }
  block.writers.resize(launch->shared_bytes / CHUNK + 1);
  block.readers = block.writers;
  block.warps.resize(launch->threads / 32);
  for (int i = 0; i < launch->threads; ++i) {
    Thread& t = *fibers[rank * launch->threads + i];
    t.block = &block, t.warp = &block.warps[i / 32], t.index = i;
    t.exited = false, t.pc = t.barrier = nullptr, t.cluster_arrivals = t.cluster_waits = 0;
    t.copies.clear(), t.stores.clear();
    memcpy(t.resume, t.start, sizeof(jmp_buf));
    t.warp->lanes[i % 32] = &t, t.warp->ready = ~0u, t.warp->live = 32;
  }
}

void run_cluster(u32 first_block) {
  cluster = Cluster();
  cluster.blocks.resize(launch->cluster);
  cluster.live = cluster.missing = launch->cluster * launch->threads;
  for (int rank = 0; rank < launch->cluster; ++rank)
    start_block(cluster.blocks[rank], rank, {first_block % launch->blocks_x + rank, first_block / launch->blocks_x});
  running = nullptr;
  if (!_setjmp(host)) run_next();
}

}  // namespace

const char* emu_launch(const Launch& request) {
  launch = &request, random_state = request.seed;
  report.clear();
  while (int(fibers.size()) < request.cluster * request.threads) add_fiber();
  std::vector<u32> order(size_t(request.blocks_x) / request.cluster * request.blocks_y);
  std::iota(order.begin(), order.end(), 0);
  for (size_t left = order.size(); left && report.empty(); --left) {
    std::swap(order[random_below(left)], order[left - 1]);
    run_cluster(order[left - 1] * request.cluster);
  }
  return report.empty() ? nullptr : report.c_str();
}

void fault(const char* format, ...) {
  char text[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  report = name(*self->block) + " thread " + std::to_string(self->index) + ": " + text + location(*self);
  _longjmp(host, 1);
}

u64 random_bits() {
  random_state = random_state * 6364136223846793005 + 1442695040888963407;
  return random_state ^ random_state >> 29;
}

void sleep(Sleepers& sleepers, const char* where) {
  self->waits_at = where;
  sleepers.push_back(self);
  suspend();
}

void wake(Sleepers& sleepers) {
  for (Thread* t : sleepers) t->warp->ready |= 1u << t->index % 32;
  sleepers.clear();
}

void give_way_to(Warp& warp) {
  self->warp->ready |= 1u << self->index % 32;
  running = &warp;
  suspend();
}

Index thread_index() { return {u32(self->index), 0}; }
Index block_index() { return self->block->index; }
Index grid_size() { return {u32(launch->blocks_x), u32(launch->blocks_y)}; }
int cluster_rank() { return self->block->rank; }

}  // namespace emu
