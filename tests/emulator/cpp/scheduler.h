// Runs a grid: gives the warps their turns, lands transfers, and finds deadlocks.
//
//   late    Warps go in order, each as far as it can. A transfer lands only when all of them wait, and one
//   for it. early   Warps and blocks go in reverse order, and transfers land at once. random  The seed picks
//   the order, the warps' speeds and the moments at which transfers land.
#pragma once

#include "blocks.h"
#include "warp.h"

class Scheduler {
 public:
  explicit Scheduler(Grid& grid)
      : grid_(grid),
        count_(uint64_t(grid.blocks[0]) * grid.blocks[1] * grid.blocks[2] / grid.cluster_blocks()),
        resident_(resident_clusters(*grid.kernel, grid, grid.call.sm_count)) {}

  ~Scheduler() {
    for (Row* registers : all_registers_) free(registers);
  }

  void run() {
    // To save memory, more clusters run at once only if these turn out to wait for them.
    const size_t usual = std::min<size_t>(resident_, grid_.schedule == kRandom ? 3 : 1);
    for (int idle_rounds = 0; started_ < count_ || !running_.empty();) {
      while (running_.size() < usual && started_ < count_) admit();
      const uint64_t before = grid_.changes;
      run_round(idle_rounds == 0);
      if (grid_.changes != before) {
        idle_rounds = 0;
        retire_clusters();
        if (grid_.schedule == kRandom && !grid_.transfers.empty() && grid_.random(4) == 0)
          land(grid_.random(grid_.transfers.size()));
      } else if (++idle_rounds > (grid_.schedule == kRandom) && !unblock(idle_rounds) &&
                 idle_rounds > kPatience) {
        throw Fault{deadlock()};
      }
    }
  }

 private:
  // A warp that only reads may look idle for this many rounds and still go on.
  static constexpr int kPatience = 2000;

  // A GPU starts the first clusters together, and each later one when there is room.
  void admit() {
    if (wave_.empty())
      for (uint64_t i = started_; i < count_ && i < started_ + resident_; ++i) wave_.push_back(i);
    const size_t choice = grid_.schedule == kLate    ? 0
                          : grid_.schedule == kEarly ? wave_.size() - 1
                                                     : grid_.random(wave_.size());
    running_.push_back(start_cluster(grid_, wave_[choice], [&] {
      if (free_registers_.empty())
        return all_registers_.emplace_back(static_cast<Row*>(calloc(grid_.kernel->registers, sizeof(Row))));
      Row* registers = free_registers_.back();
      free_registers_.pop_back();
      return registers;
    }));
    wave_.erase(wave_.begin() + choice);
    ++started_;
  }

  std::vector<Warp*> live_warps() const {
    std::vector<Warp*> warps;
    for (const auto& cluster : running_)
      for (Block& block : cluster->blocks)
        for (Warp& w : block.warps)
          if (w.alive) warps.push_back(&w);
    return warps;
  }

  void run_round(bool may_skip) {
    std::vector<Warp*> warps = live_warps();
    for (size_t i = 0; i < warps.size(); ++i) {
      if (grid_.schedule != kRandom) {
        run_turn(*warps[grid_.schedule == kLate ? i : warps.size() - 1 - i], 1 << 20);
        continue;
      }
      std::swap(warps[i], warps[i + grid_.random(warps.size() - i)]);
      // A short turn counts as a change, so one that may only be waiting gets a whole turn.
      const bool is_short = may_skip && warps[i]->strands[0].is_parked == false;
      if (!may_skip || grid_.random(warps[i]->slowness) == 0)
        run_turn(*warps[i], is_short ? 4 << grid_.random(10) : 1 << 20);
    }
  }

  void land(size_t index) {
    const Transfer transfer = std::move(grid_.transfers[index]);
    grid_.transfers.erase(grid_.transfers.begin() + index);
    ++grid_.changes;
    try {
      transfer.land();
    } catch (Fault& failure) {
      failure.message += "\n  in " + grid_.place_of(transfer.pc) + "\n  by " + name_of(*transfer.warp);
      throw;
    }
  }

  // Does the least that may let a warp go on, and returns whether there was anything to do.
  bool unblock(int idle_rounds) {
    for (size_t i = 0; i < grid_.transfers.size(); ++i) {
      Mbarrier* const barrier = grid_.transfers[i].barrier;
      if (!barrier->is_awaited) continue;
      // Nobody can tell these apart until the phase ends.
      while (i < grid_.transfers.size() && barrier->is_awaited)
        grid_.transfers[i].barrier == barrier ? land(i) : void(++i);
      return true;
    }
    for (Warp* w : live_warps())
      if (w->delay == Warp::kDelayed) return w->delay = Warp::kReleased, true;
    for (const auto& cluster : running_)
      if (cluster->awaits_previous_kernel && !cluster->has_previous_kernel_ended)
        return cluster->has_previous_kernel_ended = true;
    if (idle_rounds < 4) return false;
    if (!grid_.transfers.empty()) return land(0), true;
    return started_ < count_ && running_.size() < resident_ && (admit(), true);
  }

  void retire_clusters() {
    for (size_t n = running_.size(); n-- > 0;) {
      if (running_[n]->live_threads > 0) continue;
      for (size_t i = 0; i < grid_.transfers.size();)
        grid_.transfers[i].warp->block->cluster == running_[n].get() ? land(i) : void(++i);
      for (Block& block : running_[n]->blocks)
        for (Warp& w : block.warps) free_registers_.push_back(w.registers);
      running_.erase(running_.begin() + n);
    }
  }

  std::string awaited_by(Warp& w, const Strand& strand) const {
    const int pc = strand.pc == w.polled_pc + 1 ? w.polled_pc : strand.pc;
    const Instruction& in = grid_.kernel->code[pc];
    std::string what = grid_.place_of(pc);
    if (const Mask missing = missing_lanes(w, in, strand.lanes, strand.lanes))
      return what + text(": for lanes %#x", missing);
    if (in.opcode.rfind("mbarrier", 0) == 0 && w.awaited_mbarrier) {
      const Mbarrier& barrier = w.block->mbarriers[w.awaited_mbarrier];
      what += text(": the mbarrier at offset %u, in phase %u, lacks %d of %d arrivals and %d bytes",
                   w.awaited_mbarrier - kReservedShared, barrier.phase, barrier.pending, barrier.expected,
                   barrier.bytes);
    } else if (w.barrier_phase >= 0) {
      const uint32_t number = w[in.reg(in.opcode.find(".red") != std::string::npos)][*Lanes{strand.lanes}];
      const NamedBarrier& barrier = w.block->barriers[number];
      what += text(": barrier %u has %d of %d threads", number, barrier.arrived,
                   barrier.expected ? barrier.expected : 32 * w.block->live_warps);
    }
    return what;
  }

  std::string deadlock() const {
    std::string message = "deadlock";
    int lines = 0;
    for (Warp* w : live_warps())
      for (const Strand& strand : w->strands)
        if (++lines <= 40)
          message += text("\n  %s, lanes %#x: ", name_of(*w).c_str(), strand.lanes) + awaited_by(*w, strand);
    return lines > 40 ? message + text("\n  and %d more", lines - 40) : message;
  }

  Grid& grid_;
  const uint64_t count_, resident_;  // of clusters
  uint64_t started_ = 0;
  std::vector<uint64_t> wave_;
  std::vector<std::unique_ptr<Cluster>> running_;
  std::vector<Row*> all_registers_, free_registers_;
};
