#pragma once

#include <array>
#include <optional>

#include "transports/tcp/receiver.h"
#include "transports/tcp/sender.h"
#include "transports/tcp/transport.h"

namespace rankwise::transports::tcp {

/// The streams to one peer. The end with the lower id dials them: one at first, and the others when
/// it meets a long message. If those cannot be had, the first carries everything.
class Connection final : public transports::Connection, private Receiver::Owner {
 public:
  explicit Connection(std::shared_ptr<Transport> transport);
  ~Connection() override;

  std::string address() const override;
  std::string describe(std::string_view address) const override;
  std::unique_ptr<Request> connect(std::string_view peer) override;
  bool watch(const std::function<void(int channel)>& on_end) override;
  std::unique_ptr<Request> send(int channel, ConstBytes bytes, Content content) override;
  std::unique_ptr<Request> receive(int channel, Bytes room) override;
  std::unique_ptr<Request> flush() override;
  void abort() override;
  std::string error_text() const override;

  std::uint64_t id() const { return id_; }

  // The rest need a Lock.

  /// Takes a stream that the peer has dialed, or drops it.
  void adopt(std::uint64_t index, std::unique_ptr<Stream> stream);
  bool awaits_call() const { return connecting_ != nullptr && !dials(); }

  /// Moves one batch in each direction on each stream. Returns whether anything moved.
  bool advance();
  /// Whether advance() may have more to do, without a further event.
  bool has_work() const;
  /// Whether reading the first stream is not enough to make progress.
  bool needs_events() const;
  void expect_input() { streams_[0]->expect_input(); }

  /// Call it once in each `tick`. It counts those, so a pause of this process is no silence.
  void check_link(Seconds tick, Seconds heartbeat_timeout);

  void shut_down(const std::string& error_text);

  bool is_active = false;  ///< Whether the transport has it among those to advance.

 private:
  class Posted;

  /// How far a stream that this end has dialed has come.
  enum class Stage : std::uint8_t { Handshake, Greeted, Open };

  std::size_t read(int stream, Bytes room, bool encrypted) override;
  void on_header(const Header& header) override;
  void on_done(Operation& operation) override { end(operation, Request::Done); }

  template <class Start>
  std::unique_ptr<Request> post(Bytes bytes, int channel, Start start);
  void end(Operation& operation, Request::State state);
  void queue_header(Header::Kind kind);

  bool dials() const { return id_ < peer_id_; }
  void dial(int index);
  bool advance_dial(int index);
  bool advance_first_dial();
  bool advance_other_dials();
  void want_streams();
  void drop_other_streams();

  bool write(int index);
  bool transfer();
  std::uint64_t transfers() const;

  std::shared_ptr<Transport> transport_;
  StreamContext& context_;
  std::uint64_t id_ = 0;
  std::uint64_t peer_id_ = 0;
  net::Endpoint peer_;

  std::array<std::unique_ptr<Stream>, kStreams> streams_;
  std::array<Stage, kStreams> stages_{};
  int usable_ = 0;  ///< The number of streams that carry messages: 0, 1 or all.
  int redials_ = 0;
  bool wants_streams_ = false;
  bool has_reserved_streams_ = false;
  Seconds unanswered_{};

  Sender sender_;
  Receiver receiver_;
  Operation* connecting_ = nullptr;
  Operation* flushing_ = nullptr;
  std::function<void(int)> on_end_;
  bool is_shut_down_ = false;
  std::string error_;
};

}  // namespace rankwise::transports::tcp
