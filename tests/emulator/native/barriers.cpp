// Everything that makes one thread wait for another: warps, named barriers, the cluster and mbarriers.
#include "machine.h"

namespace emu {
namespace {

constexpr u64 INITIALIZED = 0x0BA221E2'0BA221E2;  // in an mbarrier's own bytes, until something overwrites them

void release_if_converged(Warp& warp) {
  if (!warp.converged || warp.converged < warp.live) return;
  if (warp.execute) warp.execute(warp);
  warp.converged = 0;
  wake(warp.sleepers);
}

void release_if_full(NamedBarrier& b) {
  int needed = b.needed;
  if (!needed)
    for (Warp& warp : self->block->warps) needed += warp.live ? 32 : 0;
  if (!b.arrived || b.arrived < needed) return;
  b.arrived = 0, ++b.generation;
  wake(b.sleepers);
}

// The hardware counts whole warps.
void sync_named(const char* instruction, int id, int threads) {
  NamedBarrier& b = self->block->named[id];
  u64 generation;
  converge(instruction, {&generation, nullptr, u64(id), u64(threads)}, [](Warp& warp) {
    const Operands& first = warp.operands[(warp.sleepers.empty() ? self : warp.sleepers[0])->index % 32];
    NamedBarrier& b = self->block->named[first.a];
    if (b.arrived && b.needed != int(first.b)) fault("warps disagree on the size of barrier %llu", first.a);
    for (int lane = 0; lane < 32; ++lane)
      if (!warp.lanes[lane]->exited) *static_cast<u64*>(warp.operands[lane].out) = b.generation;
    b.needed = first.b, b.arrived += 32;
    release_if_full(b);
  });
  if (b.generation == generation) sleep(b.sleepers, instruction);
}

void count_cluster_arrival() {
  if (--cluster.missing) return;
  cluster.missing = cluster.live, ++cluster.phase;
  wake(cluster.sleepers);
}

void advance_if_complete(MBarrier& b) {
  if (b.missing || b.bytes) return;
  b.missing = b.count, ++b.phase;
  wake(b.sleepers);
}

}  // namespace

void count_arrival(MBarrier& b) {
  if (!b.missing) fault("an mbarrier gets more than its %d arrivals in one phase", b.count);
  --b.missing;
  advance_if_complete(b);
}

// The last lane to come runs `execute` for all.
void converge(const char* instruction, Operands operands, void (*execute)(Warp&)) {
  Warp& warp = *self->warp;
  if (warp.converged++ && warp.instruction != instruction)
    fault("reaches %s while other lanes of its warp wait at %s", instruction, warp.instruction);
  warp.instruction = instruction, warp.execute = execute, warp.operands[self->index % 32] = operands;
  if (warp.converged < warp.live) return sleep(warp.sleepers, instruction);
  release_if_converged(warp);
}

// A thread that has exited counts as having arrived.
void leave_barriers() {
  release_if_converged(*self->warp);
  if (!self->warp->live) release_if_full(self->block->named[0]);
  if (self->cluster_arrivals == cluster.phase) count_cluster_arrival();
}

void sync_warp() { NOTE_CALLER(), converge("sync_warp"); }
void sync_block() { NOTE_CALLER(), sync_named("sync_block", 0, 0); }
void sync_threads(int id, int threads) {
  NOTE_CALLER();
  if (id < 0 || id > 15 || threads <= 0 || threads % 32) fault("no barrier %d of %d threads", id, threads);
  sync_named("sync_threads", id, threads);
}

u32 shuffle(u32 value, int lane) {
  NOTE_CALLER();
  u32 result;
  converge("shuffle", {&result, nullptr, value, u64(lane & 31)}, [](Warp& warp) {
    for (int i = 0; i < 32; ++i) {
      if (warp.lanes[i]->exited) continue;
      const Operands& mine = warp.operands[i];
      if (warp.lanes[mine.b]->exited) fault("shuffle reads lane %llu, which has exited", mine.b);
      *static_cast<u32*>(mine.out) = warp.operands[mine.b].a;
    }
  });
  return result;
}

void cluster_arrive() {
  NOTE_CALLER();
  if (self->cluster_arrivals++ != self->cluster_waits) fault("cluster_arrive twice without cluster_wait");
  count_cluster_arrival();
}

void cluster_wait() {
  NOTE_CALLER();
  if (++self->cluster_waits != self->cluster_arrivals) fault("cluster_wait without cluster_arrive");
  if (cluster.phase < self->cluster_waits) sleep(cluster.sleepers, "cluster_wait");
  // What a peer signalled before it came to this barrier has now arrived.
  for (auto& [offset, b] : self->block->mbarriers)
    for (auto& sent = b.remote_arrivals; !sent.empty() && sent.front() < self->cluster_waits; sent.pop_front())
      count_arrival(b);
}

MBarrier& mbarrier(Block& block, const void* p) {
  int offset = shared_offset(p, 8, 8);
  if (memcmp(block.shared + offset, &INITIALIZED, 8))
    fault("the mbarrier at offset %d of rank %d is not initialized, or was overwritten", offset, block.rank);
  return block.mbarriers[offset];
}

void init_barrier(void* p, int arrivals) {
  NOTE_CALLER();
  if (arrivals < 1 || arrivals >= 1 << 20) fault("an mbarrier cannot count %d arrivals", arrivals);
  MBarrier& b = self->block->mbarriers[shared_offset(p, 8, 8)];
  if (b.count) fault("an mbarrier is initialized twice");
  b.count = b.missing = arrivals;
  memcpy(p, &INITIALIZED, 8);
}

void expect(void* p, int bytes) {
  NOTE_CALLER();
  if (bytes < 0 || bytes >= 1 << 20) fault("an mbarrier cannot expect %d bytes", bytes);
  mbarrier(*self->block, p).bytes += bytes;
}

void arrive(void* p) {
  NOTE_CALLER();
  MBarrier& b = mbarrier(*self->block, p);
  // Or warps can run a phase apart, and the hardware faults if one's 32 arrivals overshoot the count.
  if (b.awaited < b.phase) fault("an arrival at an mbarrier whose last phase no thread has awaited");
  Warp* waiting = b.sleepers.empty() ? nullptr : b.sleepers[0]->warp;
  count_arrival(b);
  // If this released a buffer too soon, let its next user get there first.
  if (waiting && b.sleepers.empty() && random_below(2)) give_way_to(*waiting);
}

void arrive_in(int rank, void* p) {
  NOTE_CALLER();
  MBarrier& b = mbarrier(peer(rank), p);
  if (rank == self->block->rank) return count_arrival(b);
  auto& sent = b.remote_arrivals;
  sent.insert(std::upper_bound(sent.begin(), sent.end(), self->cluster_arrivals), self->cluster_arrivals);
}

void wait(void* p, int parity) {
  NOTE_CALLER();
  MBarrier& b = mbarrier(*self->block, p);
  if (parity & ~1) fault("a parity is 0 or 1, not %d", parity);
  self->barrier = p;
  while (b.phase % 2 == parity) sleep(b.sleepers, "the mbarrier");
  self->barrier = nullptr;
  b.awaited = b.phase;
}

void complete_bytes(MBarrier& b, int bytes) {
  b.bytes -= bytes;
  advance_if_complete(b);
}

// Lands what is in flight in a random order, and no more of it than ends the phase.
void deliver(MBarrier& b) {
  for (int phase = b.phase; b.phase == phase;) {
    size_t arrivals = b.missing ? b.remote_arrivals.size() : 0;
    if (b.transfers.empty() && (arrivals = b.remote_arrivals.size()) == 0) return;
    size_t choice = random_below(b.transfers.size() + arrivals);
    if (choice >= b.transfers.size()) {
      b.remote_arrivals.pop_front();
      count_arrival(b);
    } else {
      std::swap(b.transfers[choice], b.transfers.back());
      b.transfers.back()();
      b.transfers.pop_back();
    }
  }
}

}  // namespace emu
