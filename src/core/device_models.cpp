#include "core/device_models.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <thread>
#include <vector>

#include "core/text.hpp"

namespace ng {
namespace {

// Beyond any GPU, and small enough for the planners to count blocks and bytes in 32 bits.
constexpr int kMostSms = 1 << 14;
constexpr int kMostSharedBytes = 1 << 19;

struct Model {
  const char* key;
  const char* name;
  int capability;
  int shared_kib_per_sm;  // A block gets 1 KiB less, which the system reserves.
  int clock_mhz;
  int memory_gb_per_s;
  // The first counts the SMs. The rest are typical: a cluster stays within a GPC, and which SMs of
  // a GPC are disabled differs from chip to chip.
  std::array<int, NG_MAX_CLUSTER> clusters;
};

constexpr std::array<Model, 8> kModels{{
    {"h100", "NVIDIA H100 SXM", 90, 228, 1980, 3352, {132, 66, 39, 30, 22, 17, 15, 15}},
    {"h200", "NVIDIA H200 SXM", 90, 228, 1980, 4814, {132, 66, 39, 30, 22, 17, 15, 15}},
    {"h20", "NVIDIA H20", 90, 228, 1980, 4023, {78, 39, 23, 15, 15, 8, 8, 8}},
    {"a100", "NVIDIA A100 SXM 80GB", 80, 164, 1410, 2039, {108}},
    {"l40s", "NVIDIA L40S", 89, 100, 2520, 864, {142}},
    {"rtx4090", "NVIDIA GeForce RTX 4090", 89, 100, 2520, 1008, {128}},
    {"rtx5090", "NVIDIA GeForce RTX 5090", 120, 100, 2407, 1792, {170, 85, 52, 41, 30, 22, 22, 19}},
    {"b200", "NVIDIA B200", 100, 228, 1965, 7672, {148, 74, 48, 34, 26, 24, 16, 16}},
}};

DeviceInfo blank_description(std::string_view name) {
  DeviceInfo info{};
  info.size = sizeof(info);
  copy_text(info.name, name);
  return info;
}

}  // namespace

const DeviceInfo& cpu_device() {
  static const DeviceInfo cpu = [] {
    DeviceInfo info = blank_description("cpu");
    info.sm_count = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
    return info;
  }();
  return cpu;
}

Status describe_model(std::string_view model, DeviceInfo& info) {
  std::vector<const char*> keys;
  for (const Model& known : kModels) {
    keys.push_back(known.key);
    if (model != known.key) continue;
    info = blank_description(known.name);
    info.capability = known.capability;
    info.sm_count = known.clusters[0];
    info.shared_bytes_per_block = (known.shared_kib_per_sm - 1) * 1024;
    info.shared_bytes_per_sm = known.shared_kib_per_sm * 1024;
    info.clock_mhz = known.clock_mhz;
    info.memory_gb_per_s = known.memory_gb_per_s;
    std::ranges::copy(known.clusters, info.clusters);
    return {};
  }
  return invalid_argument("model is \"%s\"; it should be one of %s", std::string(model).c_str(),
                          join(keys, ", ").c_str());
}

Status check_description(const DeviceInfo& info) {
  if (info.capability == 0) return {};
  const auto check = [](const std::string& name, int value, int least, int most) -> Status {
    if (value >= least && value <= most) return {};
    return invalid_argument("the described device's %s is %d; it should be from %d to %d",
                            name.c_str(), value, least, most);
  };
  NG_TRY(check("capability", info.capability, 1, kAnyLaterCapability));
  NG_TRY(check("sm_count", info.sm_count, 1, kMostSms));
  NG_TRY(check("shared_bytes_per_sm", info.shared_bytes_per_sm, kReservedSharedBytes + 1,
               kMostSharedBytes));
  // The largest block must fit on an SM. Before SM80 the driver keeps nothing.
  const int reserved = info.capability >= 80 ? kReservedSharedBytes : 0;
  NG_TRY(check("shared_bytes_per_block", info.shared_bytes_per_block, 1,
               info.shared_bytes_per_sm - reserved));
  NG_TRY(check("clock_mhz", info.clock_mhz, 1, INT32_MAX));
  NG_TRY(check("memory_gb_per_s", info.memory_gb_per_s, 1, INT32_MAX));
  for (int i = 0; i < NG_MAX_CLUSTER; ++i) {
    NG_TRY(check(format("clusters[%d]", i), info.clusters[i], i == 0 ? 1 : 0, kMostSms));
  }
  return {};
}

}  // namespace ng
