// Values to and from bytes and text: the wire encoding, names, and environment variables.

#include "base/text.h"

#include <cstdint>
#include <limits>
#include <vector>

#include "base/environment.h"
#include "base/failure.h"
#include "base/log.h"
#include "base/process.h"
#include "base/serialize.h"
#include "rankwise/buffer.h"
#include "support.h"

namespace rankwise::test {
namespace {

using namespace std::string_literals;

TEST(Wire, NumbersAreLittleEndianAndLengthsHave64Bits) {
  EXPECT_EQ(encode(std::uint32_t{0x04030201}, true), "\1\2\3\4\1");
  EXPECT_EQ(encode("ab"), "\2\0\0\0\0\0\0\0ab"s);
  EXPECT_EQ(encode(std::vector<std::int16_t>{1, -1}), "\2\0\0\0\0\0\0\0\1\0\xff\xff"s);
}

TEST(Wire, NestedValuesComeBack) {
  const std::vector<std::vector<std::string>> lists = {{}, {"", "a\0b"s}};
  const Process process{"node-b", 4121, 7};
  const std::string bytes = encode(-1.5, lists, process, Failure::Timeout);
  Reader in(bytes);
  EXPECT_EQ(in.get<double>(), -1.5);
  EXPECT_EQ(in.get<std::vector<std::vector<std::string>>>(), lists);
  EXPECT_EQ(in.get<Process>(), process);
  EXPECT_EQ(in.get<Failure::Kind>(), Failure::Timeout);
  EXPECT_EQ(in.rest(), "");
}

TEST(Wire, AMessageCutAnywhereIsRefused) {
  const std::string bytes = encode(Failure{Failure::Mismatch, "text", {1, 2}});
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_TRUE(fails<Error>([&] { decode<Failure>(bytes.substr(0, size)); }, {"malformed"}));
  }
}

TEST(Wire, AHugeLengthIsRefusedWithoutAllocating) {
  const std::string bytes = encode(std::numeric_limits<std::uint64_t>::max(), 1, 2);
  EXPECT_THROW(decode<std::string>(bytes), Error);
  EXPECT_THROW(decode<std::vector<int>>(bytes), Error);
}

template <class Exception>
Exception after_the_wire(const Exception& error) {
  try {
    throw error;
  } catch (...) {
    const std::string bytes = encode(Failure::current());
    return thrown<Exception>([&] { decode<Failure>(bytes).raise(); });
  }
}

template <class... Errors>
void expect_to_cross_the_wire() {
  for (const Error& error : {Error(after_the_wire(Errors("why", {1, 3})))...}) {
    EXPECT_STREQ(error.what(), "why");
    EXPECT_EQ(error.ranks(), (std::vector{1, 3}));
  }
}

TEST(Wire, AnErrorKeepsItsTypeMessageAndRanks) {
  expect_to_cross_the_wire<Error, MismatchError, PeerLostError, TimeoutError, AbortedError,
                           RendezvousError>();
  EXPECT_STREQ(after_the_wire(std::invalid_argument("bad")).what(), "bad");
}

TEST(Text, RanksFormRuns) {
  EXPECT_EQ(format_ranks(std::vector{3}), "rank 3");
  EXPECT_EQ(format_ranks(std::vector{0, 1}), "ranks 0, 1");
  EXPECT_EQ(format_ranks(std::vector{0, 1, 2}), "ranks 0-2");
  EXPECT_EQ(format_ranks(std::vector{0, 1, 2, 4, 5, 7, 9, 10, 11, 12}), "ranks 0-2, 4, 5, 7, 9-12");
}

TEST(Text, FingerprintIsFnv1a) {
  EXPECT_EQ(fingerprint(""), 0xcbf29ce484222325);
  EXPECT_EQ(fingerprint("foobar"), 0x85944171f73967e8);
}

TEST(Names, OperatorsParseInAnyCase) {
  EXPECT_EQ(parse_reduce_op(" Max "), ReduceOp::Max);
  EXPECT_EQ(to_string(parse_reduce_op("bxor")), "bxor");
  EXPECT_TRUE(fails<std::invalid_argument>([] { parse_reduce_op("mean"); }, {"mean", "avg"}));
}

TEST(Names, DTypesAreEqualByNameAndSize) {
  for (std::uint32_t code = 0; code < DType::Opaque; ++code) {
    const DType dtype = static_cast<DType::Code>(code);
    EXPECT_EQ(DType::named(dtype.name(), dtype.size()), dtype);
  }
  EXPECT_EQ(DType::named("float32", 8).code(), DType::Opaque);
  EXPECT_EQ(DType::named("float8_e5m2", 1), DType::named("float8_e5m2", 1));
  EXPECT_NE(DType::named("float8_e5m2", 1), DType::named("float8_e4m3", 1));
  EXPECT_THROW(DType::named("void", 0), DTypeError);
}

TEST(Environment, SpacesAreIgnored) {
  const Variable rank("RANK", " 1");
  const Variable size("WORLD_SIZE", "4\r\n");
  const Variable address("MASTER_ADDR", " node-a ");
  const Variable port("MASTER_PORT", "\t0 ");
  const Variable timeout("RANKWISE_TIMEOUT", " 2.5 ");
  EXPECT_EQ(env::rank(), 1);
  EXPECT_EQ(env::world_size(), 4);
  EXPECT_EQ(env::master_addr(), "node-a");
  EXPECT_EQ(env::master_port(), 0);
  EXPECT_EQ(env::timeout().count(), 2.5);
}

TEST(Environment, UnsetAndEmptySettingsGiveTheDefaults) {
  const Variable rank("RANK", nullptr);
  const Variable timeout("RANKWISE_TIMEOUT", "");
  const Variable heartbeat("RANKWISE_HEARTBEAT_TIMEOUT", nullptr);
  const Variable backend("RANKWISE_BACKEND", " ");
  EXPECT_FALSE(env::rank());
  EXPECT_EQ(env::timeout().count(), 600);
  EXPECT_EQ(env::heartbeat_timeout().count(), 60);
  EXPECT_FALSE(env::backend());
}

template <class Read>
void expect_refused(const char* name, Read read, std::initializer_list<const char*> values) {
  for (const char* value : values) {
    const Variable variable(name, value);
    EXPECT_TRUE(fails<std::invalid_argument>(read, {name + "=\""s + value + '"'})) << value;
  }
}

TEST(Environment, ABadValueIsNamedWithItsVariable) {
  expect_refused("RANK", env::rank, {"abc", "", "-1", "1.5", "1 2", "0x1", "99999999999"});
  expect_refused("LOCAL_RANK", env::local_rank, {"-1"});
  expect_refused("WORLD_SIZE", env::world_size, {"0", "1048577"});
  expect_refused("MASTER_PORT", env::master_port, {"", " ", "-1", "65536", "http"});
  expect_refused("MASTER_ADDR", env::master_addr, {"", " "});
  expect_refused("RANKWISE_TIMEOUT", env::timeout, {"0", "-1", "nan", "10s"});
  expect_refused("RANKWISE_HEARTBEAT_TIMEOUT", env::heartbeat_timeout, {"0"});
  expect_refused("RANKWISE_LOG", log::configure, {"loud"});
}

}  // namespace
}  // namespace rankwise::test
