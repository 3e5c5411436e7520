// What all stores have in common, and FileStore's file.

#include "rankwise/store.h"

#include <filesystem>
#include <fstream>
#include <future>
#include <sstream>
#include <vector>

#include "rankwise/error.h"
#include "support.h"

namespace rankwise::test {
namespace {

using namespace std::string_literals;
using Strings = Store::Strings;

class Files : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "rankwise-test-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder = name;
    path = folder / "store";
  }

  void TearDown() override { std::filesystem::remove_all(folder); }

  void write(const std::string& bytes) const {
    ASSERT_TRUE(std::ofstream(path, std::ios::binary) << bytes << std::flush);
  }

  std::string read() const {
    return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
  }

  std::filesystem::path folder;
  std::filesystem::path path;
};

/// `one` and `two` are separate handles on the same keys.
class Stores : public Files, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    ASSERT_NO_FATAL_FAILURE(Files::SetUp());
    if (GetParam() == "file") {
      one = std::make_shared<FileStore>(path, kPatience);
      two = std::make_shared<FileStore>(path, kPatience);
      return;
    }
    const std::string host = GetParam() == "ipv6" ? "::1" : "127.0.0.1";
    const auto server = std::make_shared<TCPStore>(host, 0, TCPStoreOptions{true, kPatience});
    one = server;
    two = std::make_shared<TCPStore>(host, server->port(), TCPStoreOptions{false, kPatience});
    EXPECT_EQ(two->local_address(), host);
    if (GetParam() == "prefix") {
      one = std::make_shared<PrefixStore>("job", one);
      two = std::make_shared<PrefixStore>("job", two);
      prefix_bytes = 4;
    }
  }

  std::shared_ptr<Store> one;
  std::shared_ptr<Store> two;
  std::size_t prefix_bytes = 0;
};

INSTANTIATE_TEST_SUITE_P(, Stores, testing::Values("ipv4", "ipv6", "prefix", "file"),
                         [](const auto& kind) { return kind.param; });

TEST_P(Stores, KeepAnyBytes) {
  one->set("key", "old");
  one->set("key", "new");
  one->multi_set({"", "\0\xff"s}, {"\0\n\xfe"s, ""});
  one->multi_set({}, {});
  EXPECT_EQ(two->get("key"), "new");
  EXPECT_EQ(two->multi_get({"\0\xff"s, "", "key", ""}),
            (Strings{"", "\0\n\xfe"s, "new", "\0\n\xfe"s}));
  EXPECT_EQ(two->multi_get({}), Strings{});
  EXPECT_EQ(two->num_keys(), 3);
}

TEST_P(Stores, CheckAndDelete) {
  one->multi_set({"a", "b"}, {"1", ""});
  EXPECT_TRUE(two->check({"a", "b"}));
  EXPECT_TRUE(two->delete_key("b"));
  EXPECT_FALSE(one->delete_key("b"));
  EXPECT_FALSE(one->check({"a", "b"}));
  EXPECT_TRUE(one->check({}));
  EXPECT_EQ(one->num_keys(), 1);
}

TEST_P(Stores, CountInDecimalText) {
  EXPECT_EQ(one->add("n", 5), 5);
  EXPECT_EQ(two->add("n", -7), -2);
  EXPECT_EQ(one->get("n"), "-2");
  one->multi_set({"n", "word"}, {std::to_string(INT64_MAX), "abc"});
  EXPECT_TRUE(fails<std::invalid_argument>([&] { two->add("n", 1); }, {"overflow"}));
  EXPECT_TRUE(fails<std::invalid_argument>([&] { two->add("word", 1); }, {"word", "integer"}));
  EXPECT_EQ(two->add("n", 0), INT64_MAX);
}

TEST_P(Stores, CompareAndSet) {
  EXPECT_EQ(one->compare_set("key", "other", "a"), "");
  EXPECT_FALSE(two->check({"key"}));
  EXPECT_EQ(one->compare_set("key", "", "a"), "a");
  EXPECT_EQ(two->compare_set("key", "", "b"), "a");
  EXPECT_EQ(two->compare_set("key", "a", "b"), "b");
  EXPECT_EQ(one->get("key"), "b");
}

TEST_P(Stores, AreAtomicAcrossThreadsAndHandles) {
  std::vector<std::future<bool>> threads(4);
  for (std::size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::async(std::launch::async, [this, i] {
      Store& store = i % 2 == 0 ? *one : *two;
      for (int step = 0; step < 100; ++step) store.add("n", 1);
      return store.compare_set("leader", "", std::to_string(i)) == std::to_string(i);
    });
  }
  int leaders = 0;
  for (auto& thread : threads) leaders += thread.get() ? 1 : 0;
  EXPECT_EQ(leaders, 1);
  EXPECT_EQ(one->get("n"), "400");
}

TEST_P(Stores, ATimeoutNamesTheMissingKeys) {
  one->set("present", "1");
  const auto error = thrown<TimeoutError>([&] { two->wait({"x", "present", "y"}, kMoment); });
  EXPECT_TRUE(says(error.what(), {"x\"", "y\""}));
  EXPECT_FALSE(says(error.what(), {"present"}));
  EXPECT_TRUE(fails<TimeoutError>([&] { two->multi_get(Strings(25, "x"), kMoment); }, {"15 more"}));
  EXPECT_THROW(two->get("x", Seconds{0}), TimeoutError);
  EXPECT_THROW(two->get("x", Seconds{-1}), std::invalid_argument);
  EXPECT_EQ(two->get("present", Seconds{0}), "1");
}

TEST_P(Stores, AWaitingThreadHoldsUpNoOther) {
  auto value = std::async(std::launch::async, [&] { return two->get("key"); });
  auto counter = std::async(std::launch::async, [&] { return two->get("n"); });
  ASSERT_EQ(value.wait_for(kMoment), std::future_status::timeout);
  two->compare_set("key", "", "value");
  two->add("n", 3);
  EXPECT_EQ(value.get(), "value");
  EXPECT_EQ(counter.get(), "3");
}

TEST_P(Stores, AWaitNeedsAllItsKeysAtOnce) {
  one->set("a", "1");
  auto values = std::async(std::launch::async, [&] { return two->multi_get({"a", "b"}); });
  ASSERT_EQ(values.wait_for(kMoment), std::future_status::timeout);
  one->delete_key("a");
  one->set("b", "2");
  ASSERT_EQ(values.wait_for(kMoment), std::future_status::timeout);
  one->set("a", "3");
  EXPECT_EQ(values.get(), (Strings{"3", "2"}));
}

TEST_P(Stores, StateTheirLimitsAndStayUsable) {
  using Invalid = std::invalid_argument;
  const std::string key(Store::kMaxKeyBytes - prefix_bytes, 'k');
  std::string value(Store::kMaxValueBytes + 1, 'v');
  EXPECT_TRUE(fails<Invalid>([&] { two->set(key + "k", ""); }, {"8193 bytes", "8 KiB"}));
  EXPECT_TRUE(fails<Invalid>([&] { two->get(key + "k"); }, {"8 KiB"}));
  EXPECT_TRUE(fails<Invalid>([&] { two->set(key, value); }, {"67108865 bytes", "64 MiB"}));
  EXPECT_TRUE(fails<Invalid>([&] { two->multi_set({"a", "b"}, {"1"}); }, {"2 keys and 1 values"}));
  value.pop_back();
  two->set(key, value);
  EXPECT_TRUE(fails<Invalid>([&] { two->multi_get(Strings(4, key)); }, {"256 MiB"}));
  EXPECT_TRUE(one->get(key) == value);
  EXPECT_EQ(two->num_keys(), 1);
}

using PrefixStores = Files;

TEST_F(PrefixStores, NestAndKeepKeysApart) {
  const auto base = std::make_shared<FileStore>(path, Seconds{7});
  const auto outer = std::make_shared<PrefixStore>("a", base);
  PrefixStore inner("b", outer);
  inner.set("key", "value");
  EXPECT_EQ(base->get("a/b/key"), "value");
  EXPECT_FALSE(outer->check({"key"}));
  EXPECT_EQ(inner.timeout().count(), 7);
  EXPECT_THROW(PrefixStore("a", nullptr), std::invalid_argument);
}

using FileStores = Files;

// Files of format 1 exist outside this repository. These bytes must stay readable.
std::string format_1() {
  return "rankwise filestore 1\n"
         // multi_set({"a", "gone"}, {"x\0y", ""})
         "\x2a\0\0\0\0\0\0\0"
         "\1\0\0\0\0\0\0\0a\1\3\0\0\0\0\0\0\0x\0y"
         "\4\0\0\0\0\0\0\0gone\1\0\0\0\0\0\0\0\0"
         // delete_key("gone")
         "\x15\0\0\0\0\0\0\0"
         "\4\0\0\0\0\0\0\0gone\0\0\0\0\0\0\0\0\0"
         // add("n", -5)
         "\x14\0\0\0\0\0\0\0"
         "\1\0\0\0\0\0\0\0n\1\2\0\0\0\0\0\0\0-5"s;
}
constexpr std::size_t kLastRecordBytes = 8 + 0x14;

TEST_F(FileStores, ReadFormat1) {
  write(format_1());
  FileStore store(path, kMoment);
  EXPECT_EQ(store.multi_get({"a", "n"}), (Strings{"x\0y"s, "-5"}));
  EXPECT_EQ(store.num_keys(), 2);
  EXPECT_EQ(read(), format_1());
}

TEST_F(FileStores, AFileOfFormat1StaysInIt) {
  write("rankwise filestore 1\n");
  FileStore store(path);
  store.multi_set({"a", "gone"}, {"x\0y"s, ""});
  store.delete_key("gone");
  store.add("n", -5);
  EXPECT_EQ(read(), format_1());
}

TEST_F(FileStores, ATornLastRecordNeverHappened) {
  for (std::size_t lost = 1; lost <= kLastRecordBytes; ++lost) {
    write(format_1().substr(0, format_1().size() - lost));
    FileStore store(path);
    EXPECT_EQ(store.num_keys(), 1) << lost;
    EXPECT_EQ(store.add("n", -5), -5);
    EXPECT_EQ(read(), format_1());
  }
}

TEST_F(FileStores, NothingOfALongTornRecordOutlivesTheNextChange) {
  const std::string before = format_1().substr(0, format_1().size() - kLastRecordBytes);
  write(before + "\xff\0\0\0\0\0\0\0"s + std::string(200, 'x'));
  FileStore(path).add("n", -5);
  EXPECT_EQ(read(), format_1());
}

TEST_F(FileStores, ARepeatedKeyIsRecordedOnce) {
  FileStore(path).multi_set({"k", "k", "k"}, {"", "", "last"});
  const std::string repeated = read();
  write("");
  FileStore(path).set("k", "last");
  EXPECT_EQ(repeated, read());
}

TEST_F(FileStores, ACallThatChangesNothingWritesNothing) {
  write(format_1());
  FileStore store(path);
  EXPECT_EQ(store.compare_set("n", "other", "new"), "-5");
  EXPECT_FALSE(store.delete_key("gone"));
  EXPECT_EQ(store.add("n", 0), -5);
  store.set("n", "-5");
  EXPECT_EQ(read(), format_1());
}

TEST_F(FileStores, LeaveAForeignFileUnchanged) {
  for (const std::string& bytes :
       {"x"s, "my thesis, the only copy\n"s, "rankwise filestore 3\n"s}) {
    write(bytes);
    EXPECT_TRUE(fails<RendezvousError>([&] { const FileStore store(path); },
                                       {path.string(), "not a FileStore"}));
    EXPECT_EQ(read(), bytes);
  }
}

TEST_F(FileStores, ReportDamage) {
  const std::string where = "damaged at byte " + std::to_string(format_1().size());
  for (const std::string& tail : {std::string(8, '\xff'), "\3\0\0\0\0\0\0\0abc"s}) {
    write(format_1() + tail);
    EXPECT_TRUE(fails<RendezvousError>([&] { const FileStore store(path); }, {where}));
    EXPECT_EQ(read(), format_1() + tail);
  }
  write(format_1());
  FileStore store(path);
  write("");
  EXPECT_TRUE(fails<Error>([&] { store.num_keys(); }, {"cut short"}));
}

TEST_F(FileStores, NameAPathThatCannotBeOpened) {
  EXPECT_TRUE(fails<RendezvousError>([&] { const FileStore store(folder / "absent" / "store"); },
                                     {"absent/store", "No such file"}));
}

}  // namespace
}  // namespace rankwise::test
