// The part of Cache that follows the daemon's settings, at its start and at each reload.

#include "cache/cache.h"

namespace ucmd {

void Cache::configure(const CacheSettings& settings) {
  const TieringOptions& below = settings.below;
  if (!tiering_ && (below.drives || below.stores != 0)) {
    tiering_ = std::make_unique<Tiering>(dram(), namespaces_, pins_);
    matcher_.look_below(tiering_->at);
  }
  if (tiering_) {
    const bool had_drives = drives() != nullptr;
    tiering_->configure(below, settings.hold_lifetime);
    if (drives() && !had_drives) start_using(*drives());
  }
  holds_.set_lifetime(settings.hold_lifetime);
  requests_.set_hold_lifetime(settings.hold_lifetime);
  dram().set_may_decline(settings.may_decline);
  pin_share_ = settings.pin_share;
  pins_.set_share(pin_share_);
  Retention& retention = namespaces_.retention;
  const uint64_t max_age = std::chrono::ceil<std::chrono::milliseconds>(settings.max_age).count();
  if (std::exchange(retention.max_age, max_age) != max_age) {
    retention.sweeping_to = retention.swept_to = 0;
  }
}

void Cache::start_using(Drives& drives) {
  holds_.set_lower(drives.tier);
  requests_.set_drives(drives);
  if (misses_) misses_->set_drives(drives);
  retirement_.add_tier(drives.tier, &Namespace::lower);
  apply_quotas(drives.tier);
}

void Cache::resize_dram(uint32_t pages) {
  dram().resize(pages);
  pins_.set_share(pin_share_);
}

void Cache::set_quotas(const std::vector<std::pair<std::string, double>>& quotas) {
  std::vector<std::string> models;
  quota_shares_.clear();
  for (const auto& [model, share] : quotas) {
    models.push_back(model);
    quota_shares_.push_back(share);
  }
  namespaces_.set_quota_models(std::move(models));
  apply_quotas(dram());
  if (drives()) apply_quotas(drives()->tier);
}

void Cache::apply_quotas(Tier& tier) {
  tier.set_quotas(quota_shares_, [this](GroupId group) { return namespaces_.quota_of(group); });
}

}  // namespace ucmd
