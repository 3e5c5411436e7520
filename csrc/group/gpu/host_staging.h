#pragma once

#include <vector>

#include "gpu/device.h"
#include "group/group_context.h"
#include "rankwise/op.h"

namespace rankwise::group {

/// A valid call on GPU buffers, as a call on pinned host memory. The copies wait for what the
/// caller's stream had when this was made.
class HostStaging final : Staging, Inbox {
 public:
  HostStaging(const Op& op, Gpu where, GroupContext& context);
  HostStaging(const HostStaging&) = delete;
  HostStaging& operator=(const HostStaging&) = delete;
  ~HostStaging() override = default;

  /// With an Inbox, it must run on the caller's thread.
  const Op& op() const { return op_; }

 private:
  struct Copy {
    void* to;
    const void* from;
    std::size_t bytes;
  };

  void* pin(std::size_t bytes);
  ConstBuffer stage_input(ConstBuffer input);
  void perform(const std::vector<Copy>& copies);

  void before() override { perform(downloads_); }
  void after() override { perform(uploads_); }
  void* allocate(int index, std::size_t bytes) override;

  GroupContext& context_;
  gpu::Device& device_;
  gpu::Stream callers_;
  Inbox* callers_inbox_;
  Op op_;
  gpu::Owned ready_;
  std::vector<gpu::Owned> pinned_;
  std::vector<ConstBuffer> parts_;
  std::vector<Copy> downloads_;
  std::vector<Copy> uploads_;
};

}  // namespace rankwise::group
