#include "bootstrap/rendezvous_stores.h"
#include "rankwise/error.h"

namespace rankwise::bootstrap {
namespace {

class StoreBoard final : public Board {
 public:
  explicit StoreBoard(std::shared_ptr<Store> store) : store_(std::move(store)) {}

  std::string read(const Deadline& deadline) override {
    try {
      return store_->get(kKey, deadline.left());
    } catch (const TimeoutError&) {
      return {};
    }
  }

  std::string replace(const std::string& expected, const std::string& note) override {
    return store_->compare_set(kKey, expected, note);
  }

  void clear() override { store_->delete_key(kKey); }

  std::string local_address() const override {
    const std::string address = store_->local_address();
    return address.empty() ? "127.0.0.1" : address;
  }

 private:
  static constexpr const char* kKey = "rankwise/invitation";

  std::shared_ptr<Store> store_;
};

}  // namespace

std::unique_ptr<Board> store_board(std::shared_ptr<Store> store) {
  return std::make_unique<StoreBoard>(std::move(store));
}

}  // namespace rankwise::bootstrap
