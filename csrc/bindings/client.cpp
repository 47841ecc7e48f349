#include "bindings/arguments.h"
#include "client/cpu_copier.h"
#include "client/packed_copier.h"
#include "client/transfer_queue.h"

namespace ucmd::bindings {
namespace {

using namespace nb::literals;

using SpaceHandle = Handle<const NamespaceSpec>;
using RunTuple = std::tuple<Address, int64_t, uint32_t>;

auto match(const Handle<Session>& session, const SpaceHandle& space, nb::handle keys,
           bool hold_until_used, uint32_t start, uint32_t limit, uint64_t request,
           std::string_view task, uint32_t floor, const std::vector<uint16_t>& floored_groups,
           bool handoff) {
  session->wake_daemon();
  const std::vector<Hash> hashes = keys_from(keys);
  Request message{.op = Op::kMatch,
                  .id = request,
                  .flags = static_cast<uint16_t>((hold_until_used ? kHoldUntilUsed : 0) |
                                                 (handoff ? kHandoff : 0)),
                  .start = start,
                  .limit = limit,
                  .floor = floor,
                  .task = task_from(task)};
  for (const uint16_t group : floored_groups) message.floored_groups.set(group);
  MatchResult result{.admitted = kAllBlocks};
  Fault fault = Fault::kNone;
  try {
    std::optional<ReleasedGil> unlocked;
    result = session->match(*space.shared, hashes, message, [&] {
      if (!unlocked) unlocked.emplace();
    });
  } catch (const Unanswered& unanswered) {
    fault = unanswered.fault;
  }
  return nb::make_tuple(static_cast<int>(fault), result.longest, result.hold,
                        nb::bytes(result.usable.data(), result.usable.size()), result.present,
                        result.admitted);
}

bool poll_stores(const Handle<Session>& session, const SpaceHandle& space, nb::handle keys,
                 uint32_t start, bool afresh, bool for_load, double patience_seconds) {
  const std::vector<Hash> hashes = keys_from(keys);
  try {
    std::optional<ReleasedGil> unlocked;
    return session->poll_stores(*space.shared, hashes, start, afresh, for_load,
                                from_seconds(patience_seconds), [&] {
                                  if (!unlocked) unlocked.emplace();
                                });
  } catch (const Unanswered&) {
    return false;  // The lookup that follows reports the fault.
  }
}

// Makes a call about a prefix, with no GIL. It gives what a kMatch does, and whether it is pending.
template <typename Call>
nb::tuple about_prefix(nb::handle keys, Call call) {
  const std::vector<Hash> hashes = keys_from(keys);
  MatchResult result{};
  Fault fault = Fault::kNone;
  try {
    const ReleasedGil unlocked;
    result = call(hashes);
  } catch (const Unanswered& unanswered) {
    fault = unanswered.fault;
  }
  return nb::make_tuple(static_cast<int>(fault), result.longest, result.present, result.pending,
                        nb::bytes(result.usable.data(), result.usable.size()));
}

Handle<Transfer> prepare(const Handle<const Binding>& binding, bool storing, nb::handle keys,
                         const nb::list& block_ids, nb::handle parent, std::string_view task,
                         uint32_t decoded, bool essential, bool durable, bool handoff,
                         uint64_t salt, const std::vector<std::pair<uint16_t, uint32_t>>& floors,
                         bool layer_wise) {
  Transfer::Order order;
  order.storing = storing;
  order.binding = binding.shared;
  order.keys = keys_from(keys);
  if (!parent.is_none()) order.parent = key_from(parent);
  order.task = task_from(task);
  order.decoded = decoded;
  order.essential = essential;
  order.durable = durable;
  order.handoff = handoff;
  order.layer_wise = layer_wise && !storing;
  order.salt = salt;
  order.floors = {floors.begin(), floors.end()};
  const size_t count = order.keys.size();
  for (size_t group = 0; group < binding->layouts.size(); ++group) {
    auto& ids = order.block_ids.emplace_back();
    if (!binding->layouts[group]) continue;
    const size_t window = binding->space->groups[group].window;
    size_t required_from = window == 0 ? 0 : storing ? count : count - std::min(window, count);
    if (order.floors.contains(group)) {
      required_from = std::max<size_t>(required_from, order.floors[group]);
    }
    ids = block_ids_from(block_ids[group], count, binding->layouts[group]->blocks(), required_from);
  }
  return {std::make_shared<Transfer>(std::move(order))};
}

std::shared_ptr<Copier> packed_copier(nb::callable callback) {
  const std::shared_ptr<nb::callable> move(new nb::callable(std::move(callback)), [](auto* owned) {
    const nb::gil_scoped_acquire locked;
    delete owned;
  });
  return std::make_shared<PackedCopier>([move](const Batch& batch, const auto& ids, auto blocks) {
    const nb::gil_scoped_acquire locked;
    try {
      const auto buffer = nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(blocks.data()),
                                                            blocks.size(), PyBUF_WRITE));
      (*move)(batch.gate, batch.storing, batch.group, ids, buffer);
    } catch (const nb::python_error& error) {
      throw CopyError(nb::repr(error.value()).c_str());
    }
  });
}

void bind_descriptions(nb::module_& module) {
  nb::class_<SpaceHandle>(module, "NamespaceSpec")
      .def("__init__",
           [](SpaceHandle* self, nb::handle digest,
              const std::vector<std::pair<uint32_t, std::vector<uint32_t>>>& groups,
              const nb::bytes& description) {
             NamespaceSpec spec{key_from(digest), {}, {description.c_str(), description.size()}};
             for (const auto& [window, shard_bytes] : groups)
               spec.groups.push_back({window, shard_bytes});
             new (self) SpaceHandle{std::make_shared<NamespaceSpec>(std::move(spec))};
           })
      .def_static("unpack",
                  [](const nb::bytes& packed) {
                    try {
                      return SpaceHandle{
                          std::make_shared<NamespaceSpec>(NamespaceSpec::unpack(view_of(packed)))};
                    } catch (const ProtocolError& error) {
                      throw std::invalid_argument(error.what());
                    }
                  })
      .def_prop_ro("description",
                   [](const SpaceHandle& self) {
                     return nb::bytes(self->description.data(), self->description.size());
                   })
      .def("shard_bytes",
           [](const SpaceHandle& self, size_t group) { return self->groups.at(group).shard_bytes; })
      .def_prop_ro("digest",
                   [](const SpaceHandle& self) { return nb::bytes(&self->digest, sizeof(Hash)); });

  nb::class_<Handle<const Layout>>(module, "Layout")
      .def("__init__",
           [](Handle<const Layout>* self, const std::vector<RunTuple>& tuples, uint32_t blocks) {
             std::vector<Run> runs;
             for (const auto& [address, stride, bytes] : tuples) {
               runs.push_back({address, stride, 0, bytes});
             }
             new (self) Handle<const Layout>{std::make_shared<Layout>(std::move(runs), blocks)};
           });

  nb::class_<Handle<const Binding>>(module, "Binding")
      .def("__init__",
           [](Handle<const Binding>* self, const SpaceHandle& space, uint16_t shard,
              const std::vector<std::optional<Handle<const Layout>>>& layouts,
              const std::vector<std::tuple<uint32_t, uint16_t, uint32_t, uint32_t>>& layers) {
             Binding binding{space.shared, shard, {}};
             for (const auto& [layer, group, begin, end] : layers) {
               binding.layers.push_back({layer, group, begin, end});
             }
             for (const auto& layout : layouts) {
               binding.layouts.push_back(layout ? layout->shared : nullptr);
             }
             new (self) Handle<const Binding>{std::make_shared<Binding>(std::move(binding))};
           })
      .def("prepare", &prepare, "storing"_a, "keys"_a, "block_ids"_a, "parent"_a.none(), "task"_a,
           "decoded"_a, "essential"_a, "durable"_a, "handoff"_a, "salt"_a, "floors"_a,
           "layer_wise"_a);
}

void bind_session(nb::module_& module) {
  using Self = Handle<Session>;
  using PoolTuple = std::tuple<Place, int, bool, Address, uint64_t>;
  nb::class_<Self>(module, "Session")
      .def("__init__",
           [](Self* self, const Handle<Mapping>& arena, uint32_t page_bytes, int rings,
              int doorbell, double timeout) {
             new (self) Self{std::make_shared<Session>(arena.shared, page_bytes, rings, doorbell,
                                                       from_seconds(timeout))};
           })
      .def(
          "open",
          [](Self& self, const SpaceHandle& space) {
            try {
              self->open(*space.shared);
            } catch (const Unanswered&) {
              // Its first use tries again, and reports the fault.
            }
          },
          WithoutGil())
      .def("close_all_but",
           [](Self& self, const std::vector<SpaceHandle>& spaces) {
             std::unordered_set<Hash, HashHasher> digests;
             for (const SpaceHandle& space : spaces) digests.insert(space->digest);
             self->close_all_but(digests);
           })
      .def("match", &match)
      .def("locate",
           [](Self& self, const SpaceHandle& space, nb::handle keys) {
             return about_prefix(keys, [&](const auto& hashes) {
               return self->match(*space.shared, hashes, {.op = Op::kLocate});
             });
           })
      .def("prefetch",
           [](Self& self, const SpaceHandle& space, nb::handle keys, double nap_seconds) {
             return about_prefix(keys, [&](const auto& hashes) {
               return self->prefetch(*space.shared, hashes, from_seconds(nap_seconds));
             });
           })
      .def("pin",
           [](Self& self, const SpaceHandle& space, nb::handle keys, uint32_t milliseconds,
              uint64_t salt) {
             return about_prefix(keys, [&](const auto& hashes) {
               return self->match(*space.shared, hashes,
                                  {.op = Op::kPin, .pin_milliseconds = milliseconds, .salt = salt});
             });
           })
      .def("arena",
           [](Self& self) {
             const ArenaSize arena = self->arena();
             return std::pair(uint64_t{arena.pages} * self->page_bytes(), arena.epoch);
           })
      .def("layer_wise_limit",
           [](Self& self, const SpaceHandle& space) {
             return self->layer_wise_limit(*space.shared);
           })
      .def("has_stores", [](Self& self) { return self->has_stores(); })
      .def("poll_stores", &poll_stores)
      .def(
          "renew",
          [](Self& self, uint64_t hold) {
            try {
              return self->renew(hold);
            } catch (const Unanswered&) {
              return false;
            }
          },
          WithoutGil())
      .def(
          "drop_hold", [](Self& self, uint64_t hold) { self->drop_hold(hold); }, WithoutGil())
      .def(
          "end_request",
          [](Self& self, const SpaceHandle& space, uint64_t request, uint32_t reply_tokens) {
            self->end_request(*space.shared, request, reply_tokens);
          },
          WithoutGil())
      .def("hung_up", [](Self& self) { return self->hung_up(); })
      .def("set_registered",
           [](Self& self, uint64_t bytes, uint32_t epoch) { self->set_registered(bytes, epoch); })
      .def(
          "set_pools",
          [](Self& self, const std::vector<PoolTuple>& tuples) {
            std::vector<PoolView> pools;
            for (const auto& [place, device, home, address, bytes] : tuples) {
              pools.push_back({place, device, home, address, bytes});
            }
            self->set_pools(std::move(pools));
          },
          WithoutGil())
      .def("close", [](Self& self) { self->close(); }, WithoutGil());
}

void bind_transfers(nb::module_& module) {
  using Self = Handle<Transfer>;
  nb::class_<Self>(module, "Transfer")
      .def("done", [](Self& self) { return self->done(); })
      .def("cancel", [](Self& self) { self->cancel(); })
      .def(
          "wait", [](Self& self, double seconds) { return self->wait(from_seconds(seconds)); },
          WithoutGil())
      .def(
          "wait_layers",
          [](Self& self, uint32_t layers, double seconds) -> std::optional<bool> {
            const auto answer = self->layers().wait(layers, from_seconds(seconds));
            if (answer == LayerProgress::kNotYet) return std::nullopt;
            return answer == LayerProgress::kReady;
          },
          WithoutGil())
      .def("added", [](Self& self) { return self->added(); })
      .def("count", [](Self& self) { return self->count(); });

  module.attr("MAX_LAYERS") = LayerProgress::kAllLayers;
  module.def("instruction_sets", &instruction_sets);
  nb::class_<Handle<Copier>>(module, "Copier");
  module.def("cpu_copier", [](size_t threads, std::string_view instruction_set) {
    return Handle<Copier>{std::make_shared<CpuCopier>(threads, instruction_set)};
  });
  module.def("packed_copier",
             [](nb::callable move) { return Handle<Copier>{packed_copier(std::move(move))}; });

  nb::class_<TransferQueue>(module, "TransferQueue")
      .def("__init__",
           [](TransferQueue* self, const Handle<Copier>& copier) {
             new (self) TransferQueue(copier.shared);
           })
      .def("submit",
           [](TransferQueue& self, const Self& transfer, const Handle<Session>& session, Gate gate,
              uint64_t ticket) {
             transfer->route(session.shared, gate);
             self.submit(transfer.shared, ticket);
           })
      .def("take_ended",
           [](TransferQueue& self) {
             std::vector<std::tuple<uint64_t, int, std::string>> ended;
             for (auto& [ticket, fault, detail] : self.take_ended()) {
               ended.emplace_back(ticket, static_cast<int>(fault), std::move(detail));
             }
             return ended;
           })
      .def("close", &TransferQueue::close, WithoutGil());
}

}  // namespace

void bind_client(nb::module_& module) {
  bind_descriptions(module);
  bind_session(module);
  bind_transfers(module);
}

}  // namespace ucmd::bindings
