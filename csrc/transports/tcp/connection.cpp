#include "transports/tcp/connection.h"

#include <fmt/format.h>

#include "base/failure.h"
#include "base/limits.h"
#include "base/serialize.h"

namespace rankwise::transports::tcp {
namespace {

using Lock = Driver::Lock;

/// A flood of strangers can make the peer drop a stream before it has proved the secret.
constexpr int kMostRedials = 20;
/// One poll moves at most this many batches, since its caller has other duties.
constexpr int kStepsPerPoll = 32;
/// The other streams are not worth the program's last descriptors.
constexpr int kSpareDescriptors = 16;

struct Address {
  std::uint64_t id = 0;
  net::Endpoint endpoint;
  RANKWISE_FIELDS(id, endpoint.host, endpoint.port)
};

}  // namespace

class Connection::Posted final : public Request {
 public:
  explicit Posted(Connection& connection)
      : connection_(connection), transport_(*connection.transport_) {}
  ~Posted() override {
    if (operation.state == Pending) connection_.abort();
  }

  State wait() override {
    if (operation.state != Pending) return operation.state;
    transport_.wait([this] { return operation.state != Pending; },
                    [this] { return transport_.step_for(connection_); });
    return operation.state;
  }

  State poll() override {
    // A caller polls many connects or flushes in turn, and the progress thread serves them all.
    if (operation.state != Pending || operation.bytes.empty()) return operation.state;
    const Lock lock(transport_);
    for (int steps = 0; steps < kStepsPerPoll && operation.state == Pending; ++steps) {
      if (!transport_.step_for(connection_)) break;
    }
    transport_.note_caller();
    return operation.state;
  }

  std::size_t moved() const override { return operation.moved.load(std::memory_order_relaxed); }

  bool settle() override {
    if (wait() != Done) connection_.abort();
    return operation.state == Done;
  }

  Operation operation;

 private:
  Connection& connection_;
  Transport& transport_;
};

Connection::Connection(std::shared_ptr<Transport> transport)
    : transport_(std::move(transport)),
      context_(transport_->stream_context()),
      receiver_(*this, context_.encrypts_arrays) {
  const Lock lock(*transport_);
  id_ = transport_->add(*this);
}

Connection::~Connection() {
  const Lock lock(*transport_);
  shut_down({});
  transport_->remove(*this);
}

std::string Connection::address() const { return encode(Address{id_, transport_->endpoint()}); }

std::string Connection::describe(std::string_view address) const {
  const net::Endpoint endpoint = decode<Address>(address).endpoint;
  return fmt::format("{} port {}", endpoint.host, endpoint.port);
}

template <class Start>
std::unique_ptr<Request> Connection::post(Bytes bytes, int channel, Start start) {
  auto posted = std::make_unique<Posted>(*this);
  Operation& operation = posted->operation;
  operation.bytes = bytes;
  operation.channel = channel;
  const Lock lock(*transport_);
  try {
    start(operation);
  } catch (const std::exception&) {
    shut_down(Failure::current().message);
  }
  if (is_shut_down_) {
    shut_down({});
    if (operation.state == Request::Pending) operation.state = Request::Broken;
  } else if (has_work()) {
    transport_->activate(*this);
    transport_->notify();
  }
  return posted;
}

std::unique_ptr<Request> Connection::connect(std::string_view peer) {
  return post({}, 0, [&](Operation& operation) {
    const auto address = decode<Address>(peer);
    peer_id_ = address.id;
    peer_ = address.endpoint;
    if (usable_ > 0) return end(operation, Request::Done);
    connecting_ = &operation;
    if (dials() && !is_shut_down_) dial(0);
  });
}

bool Connection::watch(const std::function<void(int)>& on_end) {
  const Lock lock(*transport_);
  on_end_ = on_end;
  return true;
}

std::unique_ptr<Request> Connection::send(int channel, ConstBytes bytes, Content content) {
  const bool encrypted = context_.encrypts_arrays || content != Content::Array;
  const Header header{
      .size = bytes.size(), .channel = static_cast<std::uint8_t>(channel), .encrypted = encrypted};
  return post({const_cast<std::byte*>(bytes.data()), bytes.size()}, channel, [&](Operation& send) {
    if (is_shut_down_) return;
    sender_.post(header, &send);
    if (bytes.size() >= kLongBytes) want_streams();
    write(0);
  });
}

std::unique_ptr<Request> Connection::receive(int channel, Bytes room) {
  return post(room, channel, [this](Operation& receive) { receiver_.post(receive); });
}

std::unique_ptr<Request> Connection::flush() {
  return post({}, 0, [this](Operation& operation) {
    flushing_ = &operation;
    queue_header(Header::Flush);
  });
}

void Connection::abort() {
  const Lock lock(*transport_);
  shut_down({});
}

std::string Connection::error_text() const {
  const Lock lock(*transport_);
  return error_;
}

void Connection::queue_header(Header::Kind kind) {
  sender_.post({.kind = kind, .encrypted = context_.encrypts_arrays}, nullptr);
}

void Connection::end(Operation& operation, Request::State state) {
  const int channel = operation.channel;
  operation.state.store(state, std::memory_order_release);  // Its owner may now destroy it.
  transport_->notify_waiters();
  if (on_end_) on_end_(channel);
}

void Connection::shut_down(const std::string& error_text) {
  if (!std::exchange(is_shut_down_, true)) error_ = error_text;
  usable_ = 0;
  streams_[0].reset();
  drop_other_streams();
  for (Operation* send : sender_.take_unfinished()) end(*send, Request::Broken);
  for (Operation* receive : receiver_.take_unfinished()) end(*receive, Request::Broken);
  for (Operation** other : {&connecting_, &flushing_}) {
    if (*other != nullptr) end(*std::exchange(*other, nullptr), Request::Broken);
  }
}

void Connection::dial(int index) {
  streams_[index] =
      std::make_unique<Stream>(context_, net::start_connecting(peer_), net::TlsSession::Client);
  streams_[index]->owner = this;
  stages_[index] = Stage::Handshake;
}

/// Returns whether the stream is open.
bool Connection::advance_dial(int index) {
  Stream& stream = *streams_[index];
  Stage& stage = stages_[index];
  const Stream::Reading reading(stream);
  if (stage == Stage::Handshake && stream.handshake()) {
    const Hello hello{peer_id_, static_cast<std::uint64_t>(index)};
    stream.write({}, std::as_bytes(std::span(&hello, 1)), true);
    stage = Stage::Greeted;
  }
  std::byte answer{};
  if (stage == Stage::Greeted && stream.flush() && stream.read({&answer, 1}, true) > 0)
    stage = Stage::Open;
  return stage == Stage::Open;
}

bool Connection::advance_first_dial() {
  if (advance_dial(0)) {
    usable_ = 1;
    end(*std::exchange(connecting_, nullptr), Request::Done);
    return true;
  }
  if (!streams_[0]->has_failed()) return false;
  if (!streams_[0]->was_dropped() || ++redials_ > kMostRedials)
    throw Error(streams_[0]->error_text());
  dial(0);
  return true;
}

bool Connection::advance_other_dials() {
  int open = 1;
  try {
    for (int index = 1; index < kStreams; ++index) {
      open += advance_dial(index) ? 1 : 0;
      if (streams_[index]->has_failed()) throw Error(streams_[index]->error_text());
    }
  } catch (const Error&) {
    drop_other_streams();
  }
  if (open < kStreams || !streams_[1]) return false;
  usable_ = kStreams;
  sender_.start_striping();
  sender_.post_first({.kind = Header::StreamsReady, .encrypted = context_.encrypts_arrays});
  return true;
}

void Connection::want_streams() {
  if (!dials() || std::exchange(wants_streams_, true)) return;
  if (!(has_reserved_streams_ = transport_->reserve_streams())) return;
  try {
    require_descriptors(kSpareDescriptors, "stripe");
    for (int index = 1; index < kStreams; ++index) dial(index);
  } catch (const Error&) {
    drop_other_streams();
  }
}

void Connection::drop_other_streams() {
  for (int index = 1; index < kStreams; ++index) streams_[index].reset();
  if (std::exchange(has_reserved_streams_, false)) transport_->release_streams();
}

void Connection::adopt(std::uint64_t index, std::unique_ptr<Stream> stream) {
  if (is_shut_down_ || index >= kStreams || streams_[index] || (index > 0) != (usable_ > 0)) return;
  if (index > 0 && !has_reserved_streams_) {
    if (!(has_reserved_streams_ = transport_->reserve_streams())) return;
  }
  const std::byte answer{};
  stream->write({}, {&answer, 1}, true);
  stream->owner = this;
  streams_[index] = std::move(stream);
  if (index > 0) return;
  usable_ = 1;
  transport_->activate(*this);
  if (connecting_ != nullptr) end(*std::exchange(connecting_, nullptr), Request::Done);
}

std::size_t Connection::read(int stream, Bytes room, bool encrypted) {
  return streams_[stream]->read(room, encrypted);
}

void Connection::on_header(const Header& header) {
  const bool has_streams = std::count(streams_.begin(), streams_.end(), nullptr) == 0;
  if ((header.kind == Header::StreamsReady && !has_streams) ||
      (header.striped != 0 && usable_ < kStreams)) {
    throw Error("it uses streams that were never connected");
  }
  if (header.kind == Header::Message) want_streams();
  if (header.kind == Header::Flush) queue_header(Header::Flushed);
  if (header.kind == Header::Flushed && flushing_ != nullptr)
    end(*std::exchange(flushing_, nullptr), Request::Done);
  if (header.kind == Header::StreamsReady) {
    usable_ = kStreams;
    sender_.start_striping();
  }
}

bool Connection::write(int index) {
  Operation* const finished = sender_.advance(index, *streams_[index]);
  if (finished != nullptr) end(*finished, Request::Done);
  return finished != nullptr;
}

std::uint64_t Connection::transfers() const {
  std::uint64_t sum = 0;
  for (const auto& stream : streams_) sum += stream ? stream->transfers() : 0;
  return sum;
}

bool Connection::transfer() {
  bool moved = false;
  for (int index = 0; index < usable_; ++index) {
    moved |= write(index);
    const Stream::Reading reading(*streams_[index]);
    moved |= receiver_.advance(index);
  }
  return moved;
}

bool Connection::advance() {
  if (!streams_[0]) return false;
  try {
    const std::uint64_t before = transfers();
    bool moved = usable_ == 0 ? advance_first_dial() : transfer();
    if (usable_ == 1 && streams_[1] && dials()) moved |= advance_other_dials();
    if (moved || transfers() != before) return true;
    // What had arrived has now been read, so a stream's end loses nothing.
    for (int index = 0; index < usable_; ++index) {
      if (streams_[index]->has_failed()) throw Error(streams_[index]->error_text());
    }
    return false;
  } catch (const std::exception&) {
    shut_down(Failure::current().message);
    return true;
  }
}

bool Connection::has_work() const {
  if (usable_ == 0) return streams_[0] != nullptr;
  if (usable_ == 1 && streams_[1] && dials()) return true;
  for (int index = 0; index < usable_; ++index) {
    const bool reads = index == 0 || receiver_.expects(index);
    if (sender_.has_output(index) || streams_[index]->has_failed() ||
        (reads && streams_[index]->may_have_input())) {
      return true;
    }
  }
  // A Flush waits for the other streams, and only advancing the first notices that they are done.
  return receiver_.is_held_up();
}

bool Connection::needs_events() const {
  if (usable_ == 0) return true;
  for (int index = 0; index < usable_; ++index) {
    if (sender_.has_output(index) || (index > 0 && receiver_.expects(index))) return true;
  }
  return false;
}

void Connection::check_link(Seconds tick, Seconds heartbeat_timeout) {
  const auto is_unanswered = [&](const auto& stream) { return stream->is_unanswered_for(tick); };
  const bool silent = std::ranges::any_of(std::span(streams_).first(usable_), is_unanswered);
  unanswered_ = silent ? unanswered_ + tick : Seconds{0};
  // If the whole host is cut off, the store's heartbeats must notice first, since they say more.
  if (unanswered_ <= heartbeat_timeout * 9 / 8) return;
  shut_down(fmt::format(
      "the link from {} to {} port {} has delivered nothing for {:g} s, though both ranks are "
      "alive. Check that network, or choose another interface with GLOO_SOCKET_IFNAME.",
      transport_->endpoint().host, peer_.host, peer_.port, heartbeat_timeout.count()));
}

}  // namespace rankwise::transports::tcp
