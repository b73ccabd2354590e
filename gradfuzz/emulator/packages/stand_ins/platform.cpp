// What a tiling function can learn about the chip, which is an Ascend910B3.
#include <cstdio>
#include <map>

#include "stand_ins.h"

namespace fe {

enum class LocalMemType { L0_A, L0_B, L0_C, L1, L2, UB, HBM };

class OptionalInfos;

class PlatFormInfos {
  public:
    uint32_t GetCoreNum() const;
    void SetCoreNumByCoreType(const std::string &type);
    void GetLocalMemSize(const LocalMemType &type, uint64_t &size);
    bool GetPlatformResWithLock(const std::string &section, const std::string &key,
                                std::string &value);
};

class PlatformInfoManager {
  public:
    static PlatformInfoManager &GeInstance();
    uint32_t InitRuntimePlatformInfos(const std::string &soc);
    uint32_t GetPlatformInfos(std::string soc, PlatFormInfos &platform, OptionalInfos &optional);
};

constexpr uint32_t VECTOR_CORES = 40;
constexpr uint32_t CUBE_CORES = 20;
constexpr uint64_t KiB = 1024, MiB = KiB * KiB, GiB = MiB * KiB;

uint32_t PlatFormInfos::GetCoreNum() const {
    return VECTOR_CORES;
}

void PlatFormInfos::SetCoreNumByCoreType(const std::string &) {}

void PlatFormInfos::GetLocalMemSize(const LocalMemType &type, uint64_t &size) {
    // In the order of LocalMemType.
    static const uint64_t sizes[] = {64 * KiB, 64 * KiB, 128 * KiB, 512 * KiB, 192 * MiB, 192 * KiB,
                                     64 * GiB};
    size = sizes[static_cast<int>(type)];
}

bool PlatFormInfos::GetPlatformResWithLock(const std::string &, const std::string &key,
                                           std::string &value) {
    static const std::map<std::string, std::string> facts = {
        {"core_type_list", "CubeCore,VectorCore"},
        {"vector_core_cnt", std::to_string(VECTOR_CORES)},
        {"cube_core_cnt", std::to_string(CUBE_CORES)},
        {"ai_core_cnt", std::to_string(CUBE_CORES)},
        {"SoC_version", "Ascend910B3"},
        {"Short_SoC_version", "Ascend910B"},
        {"NpuArch", "2201"},
    };
    auto fact = facts.find(key);
    if (fact == facts.end()) {
        gradfuzz_lacking(("the platform's " + key).c_str(), this);
        return false;
    }
    value = fact->second;
    return true;
}

PlatformInfoManager &PlatformInfoManager::GeInstance() {
    static PlatformInfoManager manager;
    return manager;
}

uint32_t PlatformInfoManager::InitRuntimePlatformInfos(const std::string &) {
    return 0;
}

uint32_t PlatformInfoManager::GetPlatformInfos(std::string, PlatFormInfos &, OptionalInfos &) {
    return 0;
}

}  // namespace fe

extern "C" int rtGetSocVersion(char *version, uint32_t capacity) {
    std::snprintf(version, capacity, "Ascend910B3");
    return 0;
}
