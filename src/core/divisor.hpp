// Division by a number that the host knows, as one multiplication on the device.
#pragma once

#include <bit>
#include <cstdint>

namespace ng {

// A GPU's own integer division takes about a hundred cycles, and a kernel's first load waits on
// several in a row. Exact for dividends in [0, 2^31).
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int value)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<uint32_t>(value - 1)))),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << shift_) + value - 1) / value)) {}

  constexpr int value() const { return value_; }

  friend constexpr int operator/(int dividend, const Divisor& divisor) {
    const uint64_t product = uint64_t{static_cast<uint32_t>(dividend)} * divisor.multiplier_;
    return static_cast<int>(product >> divisor.shift_);
  }
  friend constexpr int operator%(int dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace ng
