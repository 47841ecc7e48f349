#include "cache/erasure.h"

#include "bindings/server.h"

namespace ucmd::bindings {
namespace {

// An Erasure, for a thread that hands its slices to the ring thread.
class ErasureSteps {
 public:
  ErasureSteps(RingServer& server, const Handle<Mapping>& arena)
      : server_(server), arena_(arena.shared) {
    const auto [dram, pages] = server.with_cache([](Cache& cache) {
      return std::pair(cache.tier(kDram), cache.tier(kDram)->pages_ever_used());
    });
    if (arena_->size() < dram->capacity_bytes()) throw std::invalid_argument("it is not the arena");
    erasure_.emplace(*dram, arena_->data(), pages);
  }

  uint64_t pass() {
    while (server_.with_cache([&](Cache&) { return erasure_->step(); })) continue;
    return erasure_->dirty_bytes();
  }

  std::vector<AttachmentId> holders() {
    auto is_dirty = [&](const Lease::Pin& pin) { return erasure_->is_dirty(pin.entry); };
    auto pins_dirty_pages = [&](const auto& grant) {
      return std::ranges::any_of(grant.second.leases[0].pins, is_dirty);
    };
    return server_.with_cache([&](Cache& cache) {
      std::vector<AttachmentId> ids;
      for (const auto& [id, client] : cache.attachments()) {
        if (std::ranges::any_of(client.grants, pins_dirty_pages)) ids.push_back(id);
      }
      return ids;
    });
  }

 private:
  RingServer& server_;
  std::shared_ptr<Mapping> arena_;
  std::optional<Erasure> erasure_;
};

}  // namespace

void bind_erasure(nb::module_& module) {
  nb::class_<ErasureSteps>(module, "Erasure")
      .def(nb::init<RingServer&, const Handle<Mapping>&>(), nb::keep_alive<1, 2>(), WithoutGil())
      .def("run_pass", &ErasureSteps::pass, WithoutGil())
      .def("holders", &ErasureSteps::holders, WithoutGil());
}

}  // namespace ucmd::bindings
