// The state of the one cluster that is running.
#pragma once
#include <setjmp.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "interface.h"

// Opens every function that a kernel calls, so that a fault or a deadlock can name the kernel's line.
#define NOTE_CALLER() (self->pc = __builtin_return_address(0))

namespace emu {

constexpr int CHUNK = 16;              // every asynchronous access is made of these
constexpr int SHARED_LIMIT = 1 << 18;  // what a descriptor can address
constexpr int SHARED_BASE = 1024;      // the driver keeps the first KiB

struct Block;
struct Thread;
struct Warp;
using Sleepers = std::vector<Thread*>;
using Effect = std::function<void()>;

// Asynchronous work that is committed in groups and awaited oldest first.
struct Groups {
  std::vector<Effect> open;
  std::deque<std::vector<Effect>> committed;

  bool empty() const {
    return open.empty() && std::all_of(committed.begin(), committed.end(), [](auto& g) { return g.empty(); });
  }
  void clear() { open.clear(), committed.clear(); }
  void commit() { committed.emplace_back().swap(open); }
  void finish_all_but(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (Effect& effect : committed.front()) effect();
  }
};

struct Thread {
  jmp_buf start, resume;
  u8* stack;
  Block* block;
  Warp* warp;
  int index;
  bool exited;
  const void* pc;
  const char* waits_at;
  const void* barrier;  // the mbarrier that it last waited on
  int cluster_arrivals, cluster_waits;
  Groups copies, stores;
};

// What one lane brings to an instruction of the whole warp.
struct Operands {
  void* out;
  const void* in;
  u64 a, b;
};

struct Warp {
  Thread* lanes[32];
  u32 ready;  // a bit for each lane that can run
  int live, converged;
  const char* instruction;
  void (*execute)(Warp&);
  Operands operands[32];
  Sleepers sleepers;
  Groups wgmmas;
  int wgmmas_allowed;  // the groups that its wgmma_wait leaves in flight
  Sleepers wgmma_sleepers;
};

struct NamedBarrier {
  int arrived, needed;  // threads; sync_block needs 0, which stands for all that are left
  u64 generation;
  Sleepers sleepers;
};

struct MBarrier {
  int count, missing, bytes, phase;
  int awaited;  // the phases that some thread has seen end
  Sleepers sleepers;
  std::vector<Effect> transfers;   // in flight; each ends by reporting its bytes
  std::deque<int> remote_arrivals;  // in flight; each is its sender's count of cluster_arrive calls
};

struct Block {
  Index index;
  int rank, live;
  bool has_inputs;
  u8* shared;
  std::vector<Warp> warps;
  NamedBarrier named[16];
  std::map<int, MBarrier> mbarriers;  // by offset
  std::vector<int> writers, readers;  // for each chunk, the asynchronous accesses in flight
};

struct Cluster {
  std::vector<Block> blocks;
  int live, missing, phase;
  Sleepers sleepers;
};

inline const Launch* launch;
inline Cluster cluster;
inline Thread* self;

// scheduler.cpp
constexpr size_t STACK_BYTES = 128 << 10;
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));
u64 random_bits();
inline u32 random_below(size_t n) { return (random_bits() >> 32) * n >> 32; }
void sleep(Sleepers& sleepers, const char* where);
void wake(Sleepers& sleepers);
void give_way_to(Warp& warp);

// memory.cpp
enum Access { READ, WRITE };
void check_global(const void* p, size_t bytes, Access access, int alignment = 1);
int shared_offset(const void* p, int bytes, int alignment);
void check_quiet(const Block& block, int offset, int bytes, Access access);
void begin_async(Block& block, int offset, int bytes, Access access);
void end_async(Block& block, int offset, int bytes, Access access);
Block& peer(int rank);
inline int swizzled(int offset, int width) { return offset ^ (offset >> 7 & (width / CHUNK - 1)) << 4; }

// barriers.cpp
void converge(const char* instruction, Operands operands = {}, void (*execute)(Warp&) = nullptr);
MBarrier& mbarrier(Block& block, const void* p);
void count_arrival(MBarrier&);
void complete_bytes(MBarrier& barrier, int bytes);
void deliver(MBarrier& barrier);
void leave_barriers();

// matrices.cpp
void finish_wgmmas(Block& block, int warpgroup);

}  // namespace emu
