#include "base/failure.h"

#include <fmt/format.h>

#include <cerrno>
#include <new>

#include "base/limits.h"
#include "rankwise/error.h"

namespace rankwise {

Failure Failure::current() {
  try {
    throw;
  } catch (const MismatchError& error) {
    return {Mismatch, error.what(), error.ranks()};
  } catch (const PeerLostError& error) {
    return {PeerLost, error.what(), error.ranks()};
  } catch (const TimeoutError& error) {
    return {Timeout, error.what(), error.ranks()};
  } catch (const AbortedError& error) {
    return {Aborted, error.what(), error.ranks()};
  } catch (const RendezvousError& error) {
    return {Rendezvous, error.what(), error.ranks()};
  } catch (const Error& error) {
    return {Other, error.what(), error.ranks()};
  } catch (const std::invalid_argument& error) {
    return {BadArgument, error.what()};
  } catch (const std::bad_alloc&) {
    return {Other, explain_errno(ENOMEM)};
  } catch (const std::exception& error) {
    return {Other, error.what()};
  } catch (...) {
    return {Other, "interrupted"};
  }
}

void Failure::raise() const {
  switch (kind) {
    case Mismatch:
      throw MismatchError(message, ranks);
    case PeerLost:
      throw PeerLostError(message, ranks);
    case Timeout:
      throw TimeoutError(message, ranks);
    case Aborted:
      throw AbortedError(message, ranks);
    case Rendezvous:
      throw RendezvousError(message, ranks);
    case BadArgument:
      throw std::invalid_argument(message);
    case Other:
      break;
  }
  throw Error(message, ranks);
}

void throw_errno(std::string_view action) {
  const std::string reason = explain_errno(errno);
  throw Error(fmt::format("cannot {}: {}", action, reason));
}

}  // namespace rankwise
