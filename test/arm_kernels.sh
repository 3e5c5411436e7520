#!/bin/sh
# Tests the NEON kernels on any machine: cross-compiles them with their unit tests, and runs those
# under QEMU. Arguments go to GoogleTest.
set -eu
cd "$(dirname "$0")/.."

cxx=aarch64-linux-gnu-g++
gtest=/usr/src/googletest/googletest
out=build/arm

if ! command -v $cxx >/dev/null || ! command -v qemu-aarch64 >/dev/null || [ ! -d $gtest ]; then
  echo "$0 needs: apt-get install g++-aarch64-linux-gnu qemu-user googletest" >&2
  exit 1
fi
mkdir -p $out

# GoogleTest is most of the work, and does not change with the checkout.
for name in gtest-all gtest_main; do
  if [ ! -f $out/$name.o ]; then
    $cxx -std=c++20 -I$gtest -I$gtest/include -c $gtest/src/$name.cc -o $out/$name.tmp
    mv $out/$name.tmp $out/$name.o
  fi
done

compile() {
  ${CMAKE_CXX_COMPILER_LAUNCHER-} $cxx -std=c++20 -Wall -Wextra -Wshadow -Werror -ffp-contract=off \
    -Iinclude -Icsrc -Itest/cpp -isystem $gtest/include -c "$@"
}
# As the release build compiles them, since the optimiser decides which instructions run.
objects=
for source in csrc/kernels/*.cpp test/cpp/kernels/*.cpp; do
  case $source in csrc/*) level=-O3 ;; *) level=-O1 ;; esac
  object=$out/$(basename "$source" .cpp).o
  compile $level -DRANKWISE_SET=baseline "$source" -o "$object"
  objects="$objects $object"
done
$cxx -pthread $objects $out/gtest-all.o $out/gtest_main.o -o $out/kernel-tests

exec qemu-aarch64 -L /usr/aarch64-linux-gnu $out/kernel-tests "$@"
