"""This process as an RPC worker: it makes calls, and has threads that serve them."""

import functools
import json
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from rankwise import _native
from rankwise._core.group import Group, handle_of
from rankwise._rpc import errors, script
from rankwise._rpc.pickling import Parts, Shared, dumps, loads, require_intact

Handler = Callable[[bytes], bytes]

_PYTHON = "{}.{}".format(*sys.version_info)


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


class Agent:
    def __init__(
        self, name: str, group: Group, timeout: float | None, threads: int, limit: int
    ) -> None:
        self._definitions = script.definitions()
        self._fingerprints = {
            name: script.fingerprint(each) for name, each in self._definitions.items()
        }
        note = json.dumps([_PYTHON, self._fingerprints])
        self.native = _native.Agent(_encoded(name), handle_of(group), timeout, threads, limit, note)
        self.node = self.native.node()
        self.names = [each.decode(errors="surrogatepass") for each in self.native.names()]
        self._rank = group.rank
        self._peer_scripts = [json.loads(each or "[null, {}]") for each in self.native.notes()]
        self._shared_with = functools.cache(self._find_shared)

    def _find_shared(self, rank: int) -> Shared:
        python, fingerprints = self._peer_scripts[rank]
        if python not in (None, _PYTHON):
            raise ValueError(
                f'worker "{self.names[rank]}" has Python {python} and this one {_PYTHON}; '
                "functions can only be sent to the same version"
            )
        alike = self._fingerprints.items() & fingerprints.items()
        return {name: self._definitions[name] for name, _ in alike}

    def start(
        self, to: str, fn: Any, args: tuple[Any, ...], kwargs: Any, timeout: float | None
    ) -> tuple[_native.RemoteCall, Callable[[_native.RemoteCall], Any]]:
        """Returns the call, and a function that decodes its result once it has finished."""
        rank = self.native.rank_of(_encoded(to))
        if not isinstance(fn, str):
            parts = dumps((self._rank, fn, args, kwargs), self._shared_with(rank))
            return self.native.call(rank, "", parts, timeout), _object_of
        if not fn or kwargs or len(args) > 1:
            raise TypeError("a named handler takes one argument of bytes, or none")
        argument = _as_bytes(args[0] if args else b"", "a named handler's argument")
        return self.native.call(rank, fn, [argument], timeout), _bytes_of

    def serve(self, handlers: Mapping[str, Handler]) -> None:
        """Starts a thread that takes requests. When no idle one is left, another is started."""

        def take_requests() -> None:
            while (request := self.node.take()) is not None:
                self._answer(request, handlers)

        threading.Thread(target=take_requests, name="rankwise-rpc", daemon=True).start()

    def _answer(self, request: _native.IncomingCall, handlers: Mapping[str, Handler]) -> None:
        shared: Shared = {}
        try:
            if request.last_taker:
                self.serve(handlers)
            reply: Parts
            if name := request.handler:
                if name not in handlers:
                    raise LookupError(f'there is no handler "{name}"')
                result = handlers[name](bytes(request.take()[0]))
                reply = [_as_bytes(result, "a named handler's result")]
            else:
                require_intact(request)
                caller, fn, args, kwargs = loads(request.take())
                shared = self._shared_with(caller)
                reply = dumps(fn(*args, **kwargs), shared)
            self.node.reply(request, reply, False)
        except BaseException as error:
            who = f'worker "{self.names[self._rank]}"'
            self.node.reply(request, errors.pack(error, who, shared), True)


def _as_bytes(value: Any, what: str) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"{what} must be bytes, not {type(value).__name__}")


def _parts_of(call: _native.RemoteCall) -> list[memoryview]:
    raised, parts = call.take()
    if raised:
        raise errors.unpack(parts)
    return parts


def _object_of(call: _native.RemoteCall) -> Any:
    return loads(_parts_of(call))


def _bytes_of(call: _native.RemoteCall) -> bytes:
    return bytes(_parts_of(call)[0])
