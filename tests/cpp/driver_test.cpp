#include "cuda/device.hpp"

#include <gtest/gtest.h>

namespace ng::cuda {
namespace {

TEST(Driver, AnyOfTheRuntimesMajorVersionOrLaterWillDo) {
  EXPECT_TRUE(check_driver(0, 12000, 12080).ok());
  EXPECT_TRUE(check_driver(0, 13000, 13000).ok());
  EXPECT_TRUE(check_driver(0, 13010, 12090).ok());
}

TEST(Driver, AnOldOneIsNamedWithWhatIsNeeded) {
  const Status status = check_driver(1, 12090, 13020);
  EXPECT_EQ(status.code, NG_UNSUPPORTED);
  EXPECT_EQ(status.message,
            "the device is cuda:1, but the driver is for CUDA 12.9; this build uses CUDA 13.2, and "
            "needs a driver for CUDA 13.0 (release 580) or later");
}

TEST(Driver, AMissingOneIsNotCalledOld) {
  EXPECT_EQ(check_driver(3, 0, 12080).message,
            "the device is cuda:3, but no NVIDIA driver was found; this build uses CUDA 12.8, and "
            "needs a driver for CUDA 12.0 (release 525) or later");
}

TEST(Driver, AnUnknownReleaseIsLeftOut) {
  EXPECT_TRUE(check_driver(0, 13000, 14000).message.ends_with("a driver for CUDA 14.0 or later"));
}

}  // namespace
}  // namespace ng::cuda
